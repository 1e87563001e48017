"""Python values as a tree of JSON, with arrays set aside. Each node that is not plain JSON has a tag."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from fastlt.backends.placement import to_host
from fastlt.inputs import tidy
from fastlt.io import kinds

_BIT_GENERATORS = {"MT19937": np.random.MT19937, "PCG64": np.random.PCG64}
_SPARSE_CLASSES = {"array": sparse.csr_array, "matrix": sparse.csr_matrix}
_PLAIN_DTYPES = "biufSUMm"


class Encoder:
    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[tuple[Any, ...], int] = {}

    def encode(self, value: Any, where: str) -> Any:
        """`where` names the value in an error."""
        if value is None or type(value) in (bool, int, str):
            return value
        if type(value) is float:
            return value if math.isfinite(value) else {"float": repr(value)}
        if kind := kinds.kind_of(value):
            return {"kind": kind.name} | {
                part: {name: self.encode(item, f"{where}.{name}") for name, item in items.items()}
                for part, items in zip(("parameters", "state"), kind.take_apart(value), strict=True)
            }
        if isinstance(value, np.generic) and value.dtype.kind in "biufU" and value.dtype != np.longdouble:
            return {"scalar": self.encode(value.item(), where), "dtype": value.dtype.str}
        if type(value) in (list, tuple):
            items = [self.encode(item, f"{where}[{place}]") for place, item in enumerate(value)]
            return items if type(value) is list else {"tuple": items}
        if type(value) is range:
            return {"range": [value.start, value.stop, value.step]}
        if isinstance(value, dict):
            return {"dict": [[self.encode(k, where), self.encode(v, f"{where}[{k!r}]")] for k, v in value.items()]}
        if sparse.issparse(value):
            rows, interface = value.tocsr(), "matrix" if sparse.isspmatrix(value) else "array"
            parts = [self._array(part, where) for part in (rows.data, rows.indices, rows.indptr)]
            return {"csr": parts, "shape": list(map(int, rows.shape)), "interface": interface}
        if isinstance(value, np.random.RandomState | np.random.Generator):
            legacy = isinstance(value, np.random.RandomState)
            state: Any = value.get_state(legacy=False) if legacy else value.bit_generator.state  # type: ignore[union-attr]
            if state["bit_generator"] in _BIT_GENERATORS:
                return {"random": self.encode(state, where), "interface": "RandomState" if legacy else "Generator"}
        if hasattr(value := to_host(value), "__array__"):
            return self._array(np.asarray(value), where)
        raise ValueError(f"{where} cannot be saved: {_objection(value)}")

    def _array(self, array: np.ndarray, where: str) -> Any:
        if array.dtype.kind == "O":
            return {"objects": self.encode(array.ravel().tolist(), where), "shape": list(array.shape)}
        if array.dtype.kind not in _PLAIN_DTYPES:
            raise ValueError(f"{where} cannot be saved: the format has no arrays of {array.dtype}")
        memory = (array.ctypes.data, array.shape, array.strides, array.dtype.str)  # stored once, however often used
        if memory not in self._numbers:
            self._numbers[memory] = len(self.arrays)
            self.arrays.append(array)
        return {"array": self._numbers[memory]}


def _objection(value: Any) -> str:
    name = f"{type(value).__module__.partition('.')[0]}'s {type(value).__name__}"
    if hasattr(value, "best_estimator_"):
        return f"the format does not hold {name}. Save its best_estimator_."
    if callable(value):
        return "it is a function, and a saved file holds no code. Use one of the built-in choices, or pickle."
    return f"the format does not hold {name}, only fastlt's own classes and {', '.join(kinds.FOREIGN)}. Use pickle."


def decode(node: Any, arrays: Callable[[int], np.ndarray]) -> Any:
    def each(nodes: Any) -> list[Any]:
        return [decode(item, arrays) for item in nodes]

    match node:
        case None | bool() | int() | float() | str():
            return node
        case list():
            return each(node)
        case {"kind": str(name), "parameters": dict(parameters), "state": dict(state)}:
            parts = (dict(zip(part, each(part.values()), strict=True)) for part in (parameters, state))
            return kinds.kind_named(name).put_together(*parts)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"scalar": value, "dtype": str(dtype)} if np.dtype(dtype).kind in "biufU":
            return np.dtype(dtype).type(decode(value, arrays))
        case {"tuple": list(items)}:
            return tuple(each(items))
        case {"range": [int(start), int(stop), int(step)]}:
            return range(start, stop, step)
        case {"dict": list(pairs)}:
            return dict(each(pairs))
        case {"array": int(number)} if (array := arrays(number)).dtype.kind in _PLAIN_DTYPES:
            return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
        case {"objects": list(items), "shape": list(shape)}:
            return np.fromiter(each(items), object, len(items)).reshape(shape)
        case {"csr": [_, _, _] as parts, "shape": [int(rows), int(columns)], "interface": str(interface)}:
            matrix = tidy(sparse.csr_array(tuple(each(parts)), shape=(rows, columns)), "a stored matrix")
            return _SPARSE_CLASSES[interface](matrix)
        case {"random": state, "interface": "RandomState" | "Generator" as interface}:
            return _random_stream(decode(state, arrays), interface)
    raise ValueError(f"it has a value of no known type: {str(node)[:60]}")


def _random_stream(state: dict[str, Any], interface: str) -> np.random.RandomState | np.random.Generator:
    if not 0 <= state["state"].get("pos", 0) <= 624:  # NumPy would read its key from there unchecked
        raise ValueError("a random generator's position is out of range")
    bits = _BIT_GENERATORS[state["bit_generator"]](0)
    if interface == "Generator":
        bits.state = state
        return np.random.Generator(bits)
    stream = np.random.RandomState(bits)
    stream.set_state(state)
    return stream
