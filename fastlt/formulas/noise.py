"""Random numbers as a function of a key and a counter, so that they do not depend on who computes them or when.

Words are 32-bit integers: uint32 arrays in NumPy, I32 values when traced.
"""

import math
from typing import Any

import numpy as np

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA
_SINE = [(-1) ** k / math.factorial(2 * k + 1) for k in reversed(range(7))]  # sin(x) / x in x^2, good to 7e-10


def threefry(key: tuple[Any, Any], counter: tuple[Any, Any]) -> tuple[Any, Any]:
    """Two random words: Threefry-2x32 with 20 rounds (Salmon, Moraes, Dror and Shaw 2011), JAX's generator."""
    schedule = (key[0], key[1], key[0] ^ key[1] ^ _KEY_PARITY)
    x, y = counter[0] + key[0], counter[1] + key[1]
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x = x + y
            y = ((y << bits) | (y >> (32 - bits))) ^ x
        x, y = x + schedule[group % 3], y + (schedule[(group + 1) % 3] + group)
    return x, y


def drop_threshold(rate: float) -> int:
    """What `is_kept` compares with, to drop at this rate rounded down to a multiple of 2**-31. Not for tracing."""
    return int(rate * 2**31)


def is_kept(word: Any, threshold: Any) -> Any:
    return (word >> 1) >= threshold


def dropout_factor(seed: Any, layer: Any, visit: Any, unit: Any, threshold: Any, boost: Any) -> Any:
    """0, or `boost` = 1 / (1 - rate), for a unit of hidden layer 0, 1, ... `visit` counts earlier rows."""
    return np.where(is_kept(threefry((seed, layer), (unit, visit))[0], threshold), boost, 0)


def normal(words: tuple[Any, Any], one: Any) -> Any:
    """A standard normal number from two random words, by Box and Muller's transform. `one` is 1 in its precision.

    The radius takes 39 bits, so the tails are right out to 7.4, and the angle takes 24.
    """
    uniform = ((words[0] >> 1) * one + ((words[1] & 255) * one + 0.5) * 2.0**-8) * 2.0**-31
    # The sine of an angle in (-pi/2, pi/2) has the law of the cosine of any angle, and needs no range reduction.
    angle = ((words[1] >> 8) * one - 2.0**23 + 0.5) * (math.pi * 2.0**-24)
    square, series = angle * angle, _SINE[0]
    for coefficient in _SINE[1:]:
        series = square * series + coefficient
    return np.sqrt(np.maximum(0, -2 * np.log(uniform))) * angle * series
