"""ReLU classifiers trained by JAX and by torch, as an expert would write them, and the processor's own limit."""

from itertools import pairwise

import numpy as np

from fastlt.backends.cpu.compiling import compiled
from fastlt.backends.cpu.routines import Code, Int, Reals, Variable, call, routine
from fastlt.backends.cpu.tasks import tasks
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.vectors import lanes_of

RATES = {"adam": 0.001, "sgd": 0.01}  # "sgd" has a momentum of 0.9
_CHAINS, _TASKS = 12, 512


def _glorot(rng, sizes):
    layers = [rng.uniform(-1, 1, (a + 1, b)) * np.sqrt(6 / (a + b)) for a, b in pairwise(sizes)]
    return [(layer[:-1].astype(np.float32), layer[-1].astype(np.float32)) for layer in layers]


class Trained:
    def __init__(self, layers):
        self.layers = layers

    def score(self, X, y):
        for weights, bias in self.layers[:-1]:
            X = np.maximum(X @ weights + bias, 0)
        return ((X @ self.layers[-1][0] + self.layers[-1][1]).argmax(axis=1) == y).mean()


def jax_trainer(X, y, sizes, batch, solver, epochs):
    """A call that trains with one jitted scan an epoch. Compiling and moving the data are done here, untimed."""
    import jax
    import jax.numpy as jnp

    def loss(layers, rows, labels):
        for weights, bias in layers[:-1]:
            rows = jax.nn.relu(rows @ weights + bias)
        scores = jax.nn.log_softmax(rows @ layers[-1][0] + layers[-1][1])
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()

    def epoch(state, X, y, batches):
        def step(state, rows):
            layers, first, second, t = state
            value, gradient = jax.value_and_grad(loss)(layers, X[rows], y[rows])
            if solver == "sgd":
                first = jax.tree.map(lambda v, g: 0.9 * v - RATES["sgd"] * g, first, gradient)
                return (jax.tree.map(jnp.add, layers, first), first, second, t + 1), value
            first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, gradient)
            second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, gradient)
            rate = RATES["adam"] * jnp.sqrt(1 - 0.999**t) / (1 - 0.9**t)
            layers = jax.tree.map(lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), layers, first, second)
            return (layers, first, second, t + 1), value

        return jax.lax.scan(step, state, batches)[0]

    rng, X, y, whole = np.random.default_rng(0), jnp.asarray(X), jnp.asarray(y), len(y) // batch * batch
    layers = _glorot(rng, sizes)
    start = (layers, *[jax.tree.map(np.zeros_like, layers)] * 2, np.float32(1))
    run_epoch = jax.jit(epoch).lower(start, X, y, np.zeros((whole // batch, batch), np.int32)).compile()

    def train():
        state = start
        for _ in range(epochs):
            state = run_epoch(state, X, y, rng.permutation(len(y))[:whole].astype(np.int32).reshape(-1, batch))
        return Trained(jax.tree.map(np.asarray, state[0]))

    return train


def torch_trainer(X, y, sizes, batch, solver, epochs):
    import torch

    X, y = torch.from_numpy(X), torch.from_numpy(y)
    torch.optim.SGD([torch.zeros(1)])  # the first optimiser imports a compiler

    def train():
        layers = [torch.nn.Linear(*shape) for shape in pairwise(sizes)]
        for layer in layers:
            torch.nn.init.xavier_uniform_(layer.weight)
        model = torch.nn.Sequential(*[part for layer in layers for part in (layer, torch.nn.ReLU(inplace=True))][:-1])
        kind, options = (torch.optim.Adam, {}) if solver == "adam" else (torch.optim.SGD, {"momentum": 0.9})
        optimiser = kind(model.parameters(), RATES[solver], fused=True, **options)
        for _ in range(epochs):
            for rows in torch.randperm(len(y)).split(batch):
                optimiser.zero_grad()
                torch.nn.functional.cross_entropy(model(X[rows]), y[rows]).backward()
                optimiser.step()
        return Trained([(layer.weight.detach().numpy().T, layer.bias.detach().numpy()) for layer in layers])

    return train


@routine
def _multiply_add(code: Code, values: Reals, rounds: Int) -> object:
    chains, factor = [Variable(values.load(first)) for first in range(_CHAINS)], values.load(_CHAINS)
    for _ in code.range(0, rounds):
        for chain in chains:
            chain.value = chain.value * factor + factor
    return sum(chain.value for chain in chains).fold()


@tasks
def _spin_task(_, where, values, rounds):
    call(where, values, rounds)


@compiled
def _spin(board, where, values, rounds):
    _spin_task(board, _TASKS, where, values, rounds)


def at_peak_rate(operations, dtype=np.float32):
    """Do this many floating-point operations on every core, in registers alone."""
    rounds = int(operations / (2 * _CHAINS * lanes_of(dtype) * _TASKS))
    with Team() as team:
        team.run(_spin, _multiply_add(dtype), np.random.default_rng(0).random(64, dtype), rounds, work=operations)
