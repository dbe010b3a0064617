"""Draws calls that read or write where indices point: caches, look-ups of columns of ids, and losses with labels."""

import random
from typing import Any

import torch
import torch.nn.functional as F

from . import draws
from .setting import Setting, meta

_MAX_CACHE_ELEMENTS = 140_000_000


def cache_write(rng: random.Random, setting: Setting) -> Any:
    """Draw a write of a few positions into a large tensor, in place."""
    batch, depth = draws.batch(rng), draws.width(rng, 32, 256)
    heads = rng.choice((1, 2, 4, 8, 8, 12, 16, 32))
    slots = min(draws.width(rng, 32, 32_768), max(2, _MAX_CACHE_ELEMENTS // (batch * heads * depth)))
    count = 1 if rng.random() < 0.4 else draws.log_uniform(rng, 1, slots)
    dtype, positions = setting.tensor(1).dtype, meta(torch.int64, count)
    cache, new, dim = meta(dtype, batch, heads, slots, depth), meta(dtype, batch, count, heads, depth), 2
    if rng.random() < 0.6:
        new = new.transpose(1, 2)
    else:
        cache, new, dim = meta(dtype, batch, slots, heads * depth), new.flatten(2), 1
    calls = (
        lambda: cache.index_copy_(dim, positions, new),
        lambda: cache.index_copy_(dim, positions, new),
        lambda: torch.ops.aten.index_put_(cache, [*[None] * dim, positions], new),
        lambda: cache.narrow(dim, (slots - count) // 2, count).copy_(new),
        lambda: cache.index_fill_(dim, positions, 0),
    )
    return rng.choice(calls)()


def row_write(rng: random.Random, setting: Setting) -> Any:
    """Draw a write of rows into a table, as memory banks, graph networks and multimodal models do."""
    width, dtype = draws.width(rng, 1, 4096), setting.tensor(1).dtype
    most = min(2_000_000, 60_000_000 // width)
    rows = draws.log_uniform(rng, 16, most)
    count = draws.log_uniform(rng, 1, min(most, 100 * rows))  # Writes to one place wait for each other.
    table, new, ids = meta(dtype, rows, width), meta(dtype, count, width), meta(torch.int64, count)
    some, spread = min(count, rows), ids[:, None].expand(count, width)
    reduction, own = rng.choice(("sum", "mean", "amax", "amax", "amin")), rng.random() < 0.4
    calls = {
        "index_copy": (0, ids[:some], new[:some]),
        "index_put": ((ids[:some],), new[:some]),
        "index_fill": (0, ids[:some], 0),
        "index_add": (0, ids, new),
        "scatter_add": (0, spread, new),
        "scatter_reduce": (0, spread, new, reduction),
        "masked_scatter": (meta(torch.bool, rows, 1).expand(rows, width), new[:some]),
    }
    name = rng.choice((*calls, "scatter_reduce"))
    options = {"include_self": own} if name == "scatter_reduce" else {}
    return getattr(table, name + rng.choice(("_", "")))(*calls[name], **options)


def column_lookup(rng: random.Random, setting: Setting) -> Any:
    """Draw a recommender's look-up of one field: few and narrow rows, whose ids may be a column of a matrix."""
    table = setting.tensor(draws.log_uniform(rng, 4, 2_000_000), draws.width(rng, 1, 256))
    history = (draws.log_uniform(rng, 2, 200),) if rng.random() < 0.25 else ()
    ids = meta(torch.int64, draws.width(rng, 1, 4096 if history else 65_536), *history, draws.log_uniform(rng, 2, 64))
    column = ids[..., rng.randrange(ids.shape[-1])]
    if rng.random() < 0.4:
        column = ids[..., 1:].flatten(1)[:256] if rng.random() < 0.25 else column.contiguous()
    if rng.random() < 0.75:
        return F.embedding(column, table)
    return table[column] if rng.random() < 0.5 else table.index_select(0, column.flatten())


def pixel_loss(rng: random.Random, setting: Setting) -> Any:
    """Draw a cross entropy with a label for each pixel or position."""
    classes, side = draws.log_uniform(rng, 2, 256), draws.width(rng, 16, 1024)
    size = (side, side) if rng.random() < 0.8 else (draws.width(rng, 16, 16_384),)
    batch = min(draws.batch(rng), max(1, 100_000_000 // (classes * size[0] ** len(size))))
    scores, labels = setting.tensor(batch, classes, *size), meta(torch.int64, batch, *size)
    weight = meta(scores.dtype, classes) if rng.random() < 0.2 else None
    return F.cross_entropy(scores, labels, weight, reduction="mean" if rng.random() < 0.75 else "none")


def ctc(rng: random.Random, setting: Setting) -> Any:
    steps, classes = draws.width(rng, 16, 1500), draws.log_uniform(rng, 10, 6000)
    batch, labels = min(draws.batch(rng), 128), draws.log_uniform(rng, max(1, steps // 16), steps // 2)
    scores = Setting("fp32", "nchw", setting.train).tensor(batch, steps, classes).transpose(0, 1)
    scores = scores.contiguous() if rng.random() < 0.5 else scores
    lengths: Any = [[size] * batch if steps % 2 else meta(torch.int64, batch) for size in (steps, labels)]
    return F.ctc_loss(
        scores, meta(torch.int64, batch, labels), lengths[0], lengths[1], zero_infinity=rng.random() < 0.5
    )
