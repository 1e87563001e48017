"""The bounds over large arrays. No library offers them, so the peer is the usual hand-written NumPy."""

from functools import partial

import numpy as np
from scipy.special import rel_entr

from fastlt import bounds


def bisected(risk, budget):
    low, high = risk, np.ones_like(risk)
    for _ in range(40):
        middle = (low + high) / 2
        inside = rel_entr(risk, middle) + rel_entr(1 - risk, 1 - middle) <= budget
        low, high = np.where(inside, middle, low), np.where(inside, high, middle)
    return high


def test_kl_inversions(race):
    rng, count = np.random.default_rng(0), 1_000_000
    arguments = rng.random(count), 10 ** rng.uniform(-6, 1, count)
    peers = {"numpy": partial(bisected, *arguments)}
    results = race(partial(bounds.kl_inv_upper, *arguments), peers, work=count, unit="inversions")
    np.testing.assert_allclose(results["fastlt"], results["numpy"], atol=1e-10)
