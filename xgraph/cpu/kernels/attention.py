"""Tasks for attention, whose kernel reads keys and values where they lie."""

from __future__ import annotations

from xgraph import _native
from xgraph.compiler.lower.formula import copy_of
from xgraph.compiler.lower.primitives import Attention, Map
from xgraph.compiler.lower.view import View
from xgraph.compiler.records import RECORDS
from xgraph.cpu import costs
from xgraph.cpu.kernels.packing import split
from xgraph.cpu.kernels.tables import table_or_map_task
from xgraph.cpu.target import Target
from xgraph.cpu.task import Task, as_rows
from xgraph.ir import dims
from xgraph.ir.dims import Dim, Number
from xgraph.ir.dtypes import BFLOAT16, FLOAT32


def attention_tasks(target: Target, attention: Attention) -> list[Task]:
    """No choice here depends on a size, so one program serves a cache of any length."""
    batch, shared, keys, _ = attention.key.shape
    _, heads, queries, channels = attention.output.shape
    sharing = heads // shared
    tasks: list[Task] = []

    def by_key_head(view: View) -> View:
        """[batch, heads of keys, queries, the heads that share one, channels]."""
        return split(view, -3, shared, sharing).transpose((0, 1, 3, 2, 4))

    def dense_rows(mask: View) -> View:
        if mask.has_dense_rows:
            return mask
        source = mask.without_repeats(3)
        dense = View.temporary(mask.dtype, source.shape)
        tasks.append(table_or_map_task(target, Map(dense, copy_of(source))))
        return dense.broadcast(mask.shape)

    rows = queries * sharing
    blocks = dims.ceil_divide(rows, _native.ATTENTION_ROWS)
    parts = _parts(target.threads, batch * shared * blocks, keys)
    # With a single part, the first task writes the output and the second has nothing to do.
    merged_rows = rows * dims.minimum(parts - 1, 1)
    partials = View.temporary(FLOAT32, (batch, shared, parts, merged_rows, channels + 2))
    operands = (
        *map(by_key_head, (attention.output, attention.x)),
        *map(as_rows, (attention.key, attention.value)),
        *(mask and by_key_head(dense_rows(mask)) for mask in (attention.mask, attention.keep)),
        partials if merged_rows else None,
    )
    parameters = RECORDS["Attention"](
        scale=attention.scale,
        diagonal=keys if attention.diagonal is None else attention.diagonal,
        window=attention.window,
        hides=attention.softmax == "hiding",
        blind_is_nan=attention.softmax == "plain",
        clears_nan=attention.softmax == "nan_to_zero",
        key_is_bfloat16=attention.key.dtype == BFLOAT16,
        value_is_bfloat16=attention.value.dtype == BFLOAT16,
        parts=parts,
    )

    def task(kernel: str, task_rows: Dim, cycles: Number) -> Task:
        shape = batch, shared, task_rows, 1, channels
        return Task(kernel, shape, operands, parameters, cycles, can_fill_window=False)

    cache_vectors = (attention.key.size + attention.value.size) / target.isa.lanes
    cycles = cache_vectors * (rows + costs.ATTENTION_LOAD_ROWS) * costs.ATTENTION_VECTOR
    main = task("attention", blocks * parts, cycles)
    tasks.append(main._replace(most_rows=1, primitives=(attention,)))
    if merged_rows:
        cycles = partials.size / target.isa.lanes * costs.ATTENTION_MERGE_VECTOR
        tasks.append(task("merge_attention", merged_rows, cycles))
    return tasks


def _parts(threads: int, blocks: Dim, keys: Dim) -> Dim:
    """Among how many threads to share the keys of each block, if there are too few blocks."""
    if threads == 1:
        return 1
    wanted = dims.minimum(costs.ATTENTION_BLOCKS_PER_THREAD * threads // blocks, threads)
    return dims.maximum(dims.minimum(wanted, keys // costs.FEWEST_SHARED_KEYS), 1)
