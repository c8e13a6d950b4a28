"""Tasks for pooling."""

from __future__ import annotations

from xgraph.compiler.lower.primitives import Pool
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, nbytes, slide_fields, window_of
from xgraph.ir.dtypes import INT8


def pool_task(target: Target, pool: Pool) -> Task:
    (top, left), (rows, width) = pool.padding, pool.x.shape[1:3]
    geometry = slide_fields(pool, pool.kernel)
    flip, lanes = 128 * (pool.x.dtype == INT8), target.isa.lanes * 4 // pool.x.dtype.itemsize
    return Task(
        "pool",
        pool.output.shape,
        (pool.output, pool.x, pool.row_counts, pool.column_counts),
        RECORDS["Pool"](**geometry, rows=rows, width=width, top=top, left=left, flip=flip),
        pool.flops / lanes + nbytes(pool.x) / costs.BYTES_PER_CYCLE,
        lanes,
        window_of(pool, pool.kernel)._replace(left=0, width=0, channelwise=True),
    )
