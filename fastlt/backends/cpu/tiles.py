"""The plan of a sweep: which routines it calls, and the block sizes that keep their data in cache."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastlt.backends.cpu import grid, shortcuts, tile_epilogues, tile_products
from fastlt.backends.cpu.grid import Grid
from fastlt.backends.cpu.microkernel import TILE_ROWS, TILE_VECTORS
from fastlt.backends.cpu.rows import Encoded, Layout
from fastlt.backends.cpu.tile_products import SLAB, SPARSE_VECTORS
from fastlt.backends.cpu.vectors import lanes_of
from fastlt.formulas.kernels import DOT

_CHUNK_BYTES = 256 << 10  # of panels, which every strip of a block reads from L2
_TILE_BYTES = 12 << 10  # stays in L1 beside the strip's rows
_BLOCK_BYTES = 4 << 20  # of gathered rows, at most
_PACKED_BYTES = 8 << 20  # of panels at a time, so that they stay in L3


class Tiles(NamedTuple):
    """A task gathers a block of rows; for each chunk of packed columns, it fills one tile a strip of the block."""

    itemsize: int
    depth: int
    stride: int = 0  # between gathered rows
    block: int = 0
    strip: int = 0
    chunk: int = 0
    packed: int = 0  # columns packed at a time
    panel: int = 0
    padding: int = 0  # the product takes columns in multiples of this
    pair_work: float = 100.0  # operations for one kernel value
    scale: float = 0.0
    shift: float = 0.0
    factor: float = 0.0
    centre: int = 0  # the address of the layout's
    # Addresses of routines; 0 where the layout has no use for one.
    gather_rows: int = 0
    gather_columns: int = 0
    place: int = 0
    product: int = 0
    count_tails: int = 0
    index_tails: int = 0
    add_tails: int = 0
    repair: int = 0
    store: int = 0
    weigh_one: int = 0
    add_rows: int = 0
    convert: int = 0
    look_up_block: int = 0
    direct_products: int = 0  # K @ weights without tiles
    combine_rows: int = 0  # for the linear kernel, which `direct_products` is given in place of the weights
    keys: int = 0  # the length of that vector


@lru_cache(maxsize=256)
def _epilogues(form: tuple[str, float], precision: Any) -> dict[str, Any]:
    return {
        "store": tile_epilogues.store(precision, form=form),
        "weigh_one": tile_epilogues.weigh_one(precision, form=form),
        "add_rows": tile_epilogues.add_rows(np.float64),
        "convert": tile_epilogues.convert(precision),
    }


def _float_products(layout: Layout, precision: Any, sources: tuple[str, str], slabs: bool) -> dict[str, Any]:
    kernel, sparse, expanded = layout.kernel, layout.head is not None, layout.expanded
    gathers = [tile_products.gather(precision, source=source, sparse=sparse, expanded=expanded) for source in sources]
    if sparse:
        product = tile_products.sparse_product(precision, measure=kernel.measure)
    else:
        product = tile_products.dense_product(precision, measure=DOT if expanded else kernel.measure, slabs=slabs)
    tails = sparse and layout.depth < layout.features
    return {
        "factor": float(-2 * kernel.scale if expanded else kernel.scale),
        "centre": layout.centre.ctypes.data,
        "gather_rows": gathers[0],
        "gather_columns": gathers[1],
        "product": product,
        "count_tails": tile_products.count_tails(np.float64) if tails else 0,
        "index_tails": tile_products.index_tails(np.float64, source=sources[1]) if tails else 0,
        "add_tails": tile_products.add_tails(precision, measure=kernel.measure, source=sources[0]) if tails else 0,
        "repair": tile_products.repair(precision, name=kernel.name, sparse=sparse, sources=sources) if expanded else 0,
    }


def _grid_products(layout: Grid) -> dict[str, Any]:
    distance = layout.kernel.measure != DOT
    return {
        "factor": float(layout.kernel.scale * layout.step**2),
        "gather_rows": grid.gather(np.float32, distance=distance, columns=False),
        "gather_columns": grid.gather(np.float32, distance=distance, columns=True),
        "product": grid.product(np.float32, distance=distance, skip_zeros=layout.skip_zeros),
    }


def plan_tiles(layout: Layout | Grid, precision: Any, row_dtype: str, columns: Encoded) -> Tiles:
    """Sizes depend on the layout and the columns alone, because they fix the order in which a row's sum is taken."""
    kernel, depth = layout.kernel, layout.depth
    if isinstance(layout, Grid):
        sparse, slabs, products = False, False, _grid_products(layout)
    else:
        sparse, slabs = layout.head is not None, layout.head is None and depth > 2 * SLAB
        products = _float_products(layout, precision, (row_dtype, columns.dtype), slabs)
    itemsize, lanes = np.dtype(precision).itemsize, lanes_of(precision)
    padding = lanes * (SPARSE_VECTORS if sparse else TILE_VECTORS)
    column_bytes = max(depth, 1) * itemsize
    block = TILE_ROWS * min(16, max(1, _BLOCK_BYTES // (TILE_ROWS * column_bytes)))
    if products.get("add_tails"):
        chunk = 1024  # a row looks its rare features up once a chunk
    elif sparse or slabs:
        chunk = 128
    else:
        chunk = min(_CHUNK_BYTES // column_bytes, _TILE_BYTES // (TILE_ROWS * itemsize))
    chunk = padding * max(1, chunk // padding)
    return Tiles(
        itemsize,
        depth,
        stride=lanes * (-(-depth // lanes) | 1),  # an odd number of vectors spreads a strip over the cache's sets
        block=block,
        strip=block if slabs else 8 * TILE_ROWS if sparse else TILE_ROWS,
        chunk=chunk,
        packed=chunk * max(1, min(8192, _PACKED_BYTES // column_bytes) // chunk),
        panel=lanes * TILE_VECTORS,
        padding=padding,
        pair_work=(2 * columns.entries_per_row + 24) * itemsize / 4,
        scale=float(kernel.scale),
        shift=float(kernel.shift),
        place=tile_products.place(precision, sparse=sparse),
        **products,
        **_epilogues(kernel.form, precision),
    )


def with_linear_products(tiles: Tiles, layout: Layout, rows: Encoded) -> Tiles:
    """For the linear kernel, K @ weights = X @ (weights @ Z): one pass over the rows, and in float64."""
    form = {"source": rows.dtype, "sparse": layout.head is not None}
    return tiles._replace(
        direct_products=shortcuts.project_rows(np.float64, **form),
        combine_rows=shortcuts.combine_rows(np.float64, **form),
        keys=layout.features + (0 if layout.head is None else len(layout.head)),
    )


def plan_look_ups(gram: np.ndarray, precision: Any) -> Tiles:
    return Tiles(
        np.dtype(precision).itemsize,
        len(gram),
        look_up_block=shortcuts.look_up_block(precision, source=gram.dtype.char),
        direct_products=shortcuts.look_up_products(np.float64, source=gram.dtype.char),
    )
