"""The Gram matrix of the rows still in play. Wide rows make kernel values dear, and late rounds reuse the same ones."""

from typing import Any

import numpy as np

from fastlt.backends.cpu.products import gram_of_rows
from fastlt.backends.cpu.rows import Encoded
from fastlt.backends.cpu.team import Team
from fastlt.backends.cpu.tiles import Tiles, plan_look_ups

Source = tuple[Tiles, Encoded]  # of kernel values

_DEAR_FROM = 160  # operations for a kernel value, about three times the cost of fetching one


class StoredGram:
    """Of at most `budget` bytes. `rows` are sorted, and empty while nothing is stored."""

    def __init__(self, source: Source, precision: Any, budget: float, team: Team) -> None:
        self._computed, self._precision, self._team = source, precision, team
        tiles, data = source
        self._most_entries = (
            budget / tiles.itemsize if tiles.pair_work >= _DEAR_FROM and not tiles.direct_products else 0
        )
        self._stored, self._places = source, np.full(data.count if self._most_entries > 0 else 0, -1)
        self.rows = np.empty(0, np.int64)

    def source_for(self, rows: np.ndarray) -> tuple[Source, np.ndarray]:
        """Where to get kernel values among these rows, and their numbers there."""
        if len(self.rows) and (places := self._places[rows]).min() >= 0:
            return self._stored, places
        return self._computed, rows

    def store_if_it_pays(self, rows: np.ndarray, spent: float, expected: float) -> None:
        """`spent` and `expected` count kernel values. An easy problem may need far fewer than expected, so nothing is
        stored before it has cost twice as much as storing would."""
        affordable = min(self._most_entries, spent, 2 * expected)
        if affordable > 0 and self.source_for(rows)[0] is self._computed:
            wanted = np.zeros(len(self._places), bool)
            wanted[rows] = True
            if np.count_nonzero(wanted) ** 2 <= affordable:
                self.store(np.flatnonzero(wanted))

    def store(self, rows: np.ndarray) -> None:
        self._places[self.rows], self._stored = -1, self._computed  # frees the old matrix first
        gram = gram_of_rows(*self._computed, rows, self._precision, self._team)
        self._stored = plan_look_ups(gram, self._precision), Encoded(gram, len(gram), 0)
        self._places[rows], self.rows = np.arange(len(rows)), rows
