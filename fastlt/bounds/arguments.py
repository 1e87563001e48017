"""What every bound shares: the domain of each argument, and rounding towards the safe side."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

# Any array-like as an argument. As a result, a float if every argument is a scalar, else an array.
Numbers: TypeAlias = Any
Domain: TypeAlias = tuple[str, Callable[[np.ndarray], np.ndarray]]
Function = TypeVar("Function", bound=Callable[..., Any])

# Relative. Far above the rounding of any formula here, and far below anything that matters to a risk.
PAD = 2.0**-40

NUMBER: Domain = ("a number", lambda x: ~np.isnan(x))
FINITE: Domain = ("finite", np.isfinite)
PROBABILITY: Domain = ("in [0, 1]", lambda x: (x >= 0) & (x <= 1))
POSITIVE: Domain = ("positive and finite", lambda x: (x > 0) & (x < np.inf))
SIZE: Domain = ("non-negative and finite", lambda x: (x >= 0) & (x < np.inf))
SIZE_OR_INFINITY: Domain = ("non-negative", lambda x: x >= 0)
COUNT: Domain = ("a whole number of at least 0", lambda x: (x >= 0) & (x < np.inf) & (x == np.floor(x)))
POSITIVE_COUNT: Domain = ("a whole number of at least 1", lambda x: (x >= 1) & (x < np.inf) & (x == np.floor(x)))

_USUAL_DOMAINS: dict[str, Domain] = {
    "risk": PROBABILITY,
    "kl": SIZE_OR_INFINITY,
    "n": POSITIVE_COUNT,
    "delta": ("strictly between 0 and 1", lambda x: (x > 0) & (x < 1)),
}


def checked(**domains: Domain) -> Callable[[Function], Function]:
    """Hand a formula its arguments as float64 arrays within their domains, and unwrap a scalar result.

    `risk`, `kl`, `n` and `delta` have their usual domains unless named here.
    """
    domains = _USUAL_DOMAINS | domains

    def decorate(formula: Function) -> Function:
        signature = inspect.signature(formula)

        @functools.wraps(formula)
        def call(*args: Any, **kwargs: Any) -> Any:
            given = signature.bind(*args, **kwargs)
            given.apply_defaults()
            arrays = {
                name: within(name, value, domains[name])
                for name, value in given.arguments.items()
                if not (value is None and signature.parameters[name].default is None)
            }
            # Infinities are meaningful here: an infinite KL gives the trivial bound.
            with np.errstate(all="ignore"):
                result = np.asarray(formula(**arrays))
            return result.item() if result.ndim == 0 else result

        return cast(Function, call)

    return decorate


def within(name: str, value: Any, domain: Domain) -> np.ndarray:
    """Return `value` as a float64 array, or raise a ValueError that names the first entry outside `domain`."""
    description, contains = domain
    try:
        if np.iscomplexobj(value):
            raise TypeError
        array = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be {description}, in the range of float64; got {value!r}") from None
    inside = contains(array)
    if not inside.all():
        raise ValueError(f"{name} must be {description}; got {array[~inside].flat[0]}")
    return array


def require(holds: Numbers, message: str) -> None:
    """Raise a ValueError unless a relation between arguments holds everywhere."""
    if not np.all(holds):
        raise ValueError(message)


def round_up(value: Numbers, limit: Numbers = 1.0) -> Numbers:
    """Pad a non-negative bound for rounding, and clip it to the trivial bound."""
    return np.minimum(value * (1 + PAD), limit)
