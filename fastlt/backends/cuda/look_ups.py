"""The counterparts of `kernel_tiles.store_blocks` and `weigh` for a Gram matrix that the user has computed."""

import numpy as np

from fastlt.backends.cuda.compiling import kernel
from fastlt.backends.cuda.kernel_tiles import read_job
from fastlt.backends.cuda.language import WARP, Address, Code, Doubles, Int, Ints, Reals, element_of, pointer_to
from fastlt.backends.cuda.matrices import rows_by_warp
from fastlt.backends.tracing import F64


@kernel
def store_blocks(
    code: Code, gram: Address, n: Int, index: Ints, sizes: Ints, capacity: Int, blocks: Reals, *, source: str
) -> None:
    """Block (p, i) fills row i of blocks[p]."""
    problem, i = code.block[0], code.block[1]
    size, own = sizes[problem], index.row(problem, capacity)
    with code.when(i < size):
        row = pointer_to(code, gram, element_of(source)).row(own[i], n)
        for j in code.range(code.thread, capacity, code.threads):
            blocks.row(problem * capacity + i, capacity)[j] = row[own[np.minimum(j, size - 1)]]


@kernel
def weigh(
    code: Code, gram: Address, n: Int, row_index: Ints, column_index: Ints, jobs: Ints, weights: Reals, out: Doubles,
    *, source: str,
) -> None:  # fmt: skip
    job = read_job(code, jobs)
    for r in rows_by_warp(code, np.where(job.columns > 0, job.rows, 0)):
        row, total = (
            pointer_to(code, gram, element_of(source)).row(row_index[job.first_row + r], n),
            code.variable(0, F64),
        )
        for c in code.range(code.lane, job.columns, WARP):
            total.value = (
                total.value + row[column_index[job.first_column + c]].cast(F64) * weights[job.first_weight + c]
            )
        product = code.warp_fold(total.value, np.add)
        with code.when(code.lane == 0):
            out[job.first_out + r] = out[job.first_out + r] + product
