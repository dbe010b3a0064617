"""Draws the operators with which language models generate, in the forms that transformers gives them."""

import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...graph.op import Op
from . import draws
from .setting import Setting

MAX_READ_BYTES = 2_000_000_000
PRECISIONS = {"bf16": 78, "fp16": 14, "fp32": 6, "tf32": 2}
_MAX_KEYS = 32_768


class Heads(NamedTuple):
    """The heads of an attention layer."""

    shared: int  # Those of the keys and values.
    group: int  # The query heads that share each.
    size: int

    @property
    def queries(self) -> int:
        return self.shared * self.group


def heads(rng: random.Random) -> Heads:
    shared = draws.weighted(rng, {1: 4, 2: 3, 4: 4, 8: 7, 16: 2, 32: 2, draws.log_uniform(rng, 3, 64): 5})
    group = draws.weighted(rng, {1: 7, 2: 4, 3: 2, 4: 6, 5: 1, 6: 1, 7: 1, 8: 4, 12: 0.5, 16: 1})
    if shared == 1 and rng.random() < 0.5:
        group = draws.log_uniform(rng, 4, 72)
    size = draws.weighted(rng, {32: 1, 64: 7, 80: 1, 96: 1.5, 128: 10, 256: 3.5})
    if rng.random() < 0.1:
        size = draws.rounded(rng.uniform(32, 256), rng.choice((4, 8, 8, 16, 32)))
    return Heads(shared, min(group, 128 // shared), size)


def batch(rng: random.Random) -> int:
    if rng.random() < 0.65:
        return 1 << rng.choice((0, 0, 0, 1, 2, 3, 3, 4, 5, 6, 7, 8, 9))
    return draws.log_uniform(rng, 1, 512)


def length(rng: random.Random, most: int = _MAX_KEYS) -> int:
    """Draw a number of keys. A growing cache passes through every length, and alignment may pick the kernel."""
    step, extra = draws.weighted(rng, {(1, 0): 60, (8, 0): 8, (64, 0): 10, (128, 0): 10, (128, 1): 12})
    return draws.rounded(draws.log_uniform(rng, 16, most), step) + extra


def vocabulary(rng: random.Random) -> int:
    return draws.rounded(draws.log_uniform(rng, 16_000, 270_000), rng.choice((1, 2, 8, 64, 64, 128, 256)))


def width(rng: random.Random, low: int, high: int) -> int:
    """Draw a width that is mostly well aligned, as published ones are, and otherwise as pruning leaves it."""
    step = draws.weighted(rng, {1: 6, 2: 3, 8: 10, 32: 9, 64: 16, 128: 22, 256: 20, 1024: 14})
    return draws.rounded(draws.log_uniform(rng, low, high), min(step, 2 * low))


def _cache_shape(rng: random.Random) -> tuple[int, Heads, int]:
    """Draw a batch, heads and a number of keys, of which a GPU could hold many layers."""
    while True:
        rows, layer, keys = batch(rng), heads(rng), max(length(rng), length(rng, 2048))
        if 4 * rows * layer.shared * keys * layer.size <= MAX_READ_BYTES:
            return rows, layer, keys


def _projected(setting: Setting, rows: int, count: int, tokens: int, size: int, packed: int = 1) -> Tensor:
    """Return heads as a projection leaves them, which may have `packed` such results side by side."""
    own = setting.tensor(rows, tokens, packed * count * size)[..., : count * size]
    return own.view(rows, tokens, count, size).transpose(1, 2)


def _repeated(cached: Tensor, group: int) -> Tensor:
    """Give each query head its own keys or values. That is a copy, unless all share one head."""
    return cached[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _mask(rows: int, queries: int, keys: int, padded: bool) -> Tensor:
    mask = torch.empty(rows if padded else 1, 1, queries, keys, dtype=torch.bool, device="meta")
    return mask.expand(rows, -1, -1, -1)


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    group, causal = query.shape[1] // key.shape[1], mask is None and query.shape[2] > 1
    if mask is not None:
        key, value = _repeated(key, group), _repeated(value, group)
    scale, grouped = query.shape[-1] ** -0.5, mask is None and group > 1
    return F.scaled_dot_product_attention(query, key, value, mask, is_causal=causal, scale=scale, enable_gqa=grouped)


def attention(rng: random.Random, setting: Setting) -> Tensor:
    """Draw attention of one query over a cache. A CUDA graph or a static cache brings a mask, and T5 a bias."""
    rows, layer, keys = _cache_shape(rng)
    form = draws.weighted(rng, {"plain": 46, "masked": 44, "padded": 7, "biased": 3})
    query = setting.tensor(rows, layer.queries, 1, layer.size)  # As rotary embeddings leave it.
    if layer.group == 1 and rng.random() < 0.3:
        query = _projected(setting, rows, layer.queries, 1, layer.size, packed=3)
    key, value = (setting.tensor(rows, layer.shared, keys, layer.size) for _ in range(2))
    if form == "biased":
        return _attend(query, key, value, setting.tensor(1, layer.queries, 1, keys))
    return _attend(query, key, value, None if form == "plain" else _mask(rows, 1, keys, form == "padded"))


def prompt_attention(rng: random.Random, setting: Setting) -> Tensor:
    """Draw a long prompt's attention to itself."""
    layer, tokens = heads(rng), max(length(rng, 16_384), length(rng), 256)
    rows = max(1, draws.log_uniform(rng, 1024, 65_536) // tokens)
    query = _projected(setting, rows, layer.queries, tokens, layer.size)
    key, value = (setting.tensor(rows, layer.shared, tokens, layer.size) for _ in range(2))
    return _attend(query, key, value, _mask(rows, tokens, tokens, padded=False) if rng.random() < 0.4 else None)


def projection(rng: random.Random, setting: Setting) -> Tensor:
    """Draw a product of a few rows and a large weight."""
    inner = width(rng, 512, 12_288)
    outer = draws.weighted(rng, {inner: 2, width(rng, inner, 6 * inner): 6, width(rng, 128, inner): 2})
    inner, outer = (outer, inner) if outer > inner and rng.random() < 0.45 else (inner, outer)
    source = setting.tensor(batch(rng), inner)
    if rng.random() < 0.08:  # GPT-2 keeps its weights the other way round.
        return torch.addmm(setting.tensor(outer), source, setting.tensor(inner, outer))
    return F.linear(source, setting.tensor(outer, inner), setting.tensor(outer) if rng.random() < 0.18 else None)


def logits(rng: random.Random, setting: Setting) -> Tensor:
    inner = width(rng, 384, 8192)
    return F.linear(setting.tensor(batch(rng), inner), setting.tensor(vocabulary(rng), inner))


def cache_update(rng: random.Random, setting: Setting) -> Tensor:
    """Draw the write of one token into a growing cache, a static one, or a static window that is full."""
    rows, layer, keys = _cache_shape(rng)
    cached = setting.tensor(rows, layer.shared, keys, layer.size)
    new = _projected(setting, rows, layer.shared, 1, layer.size)
    form = draws.weighted(rng, {"growing": 66, "sliding": 8, "static": 18, "rolling": 8})
    if form == "static":
        tokens = 1 if rng.random() < 0.7 else rng.randint(1, keys)  # A prompt is written the same way.
        places = torch.empty(tokens, dtype=torch.int64, device="meta")
        return cached.index_copy_(2, places, _projected(setting, rows, layer.shared, tokens, layer.size))
    if form == "rolling":
        return cached.copy_(cached.roll(-1, -2))
    return torch.cat([cached[:, :, 1:] if form == "sliding" else cached, new], -2)


def repeated_heads(rng: random.Random, setting: Setting) -> Tensor:
    rows, layer, keys = _cache_shape(rng)
    return _repeated(setting.tensor(rows, max(layer.shared, 2), keys, layer.size), max(layer.group, 2))


def token_choice(rng: random.Random, setting: Setting) -> Any:
    """Greedy decoding, or a part of sampling."""
    scores = setting.tensor(batch(rng), vocabulary(rng))
    form = draws.weighted(rng, {"greedy": 5, "softmax": 2, "log_softmax": 1, "top-k": 2, "top-p": 2})
    if form == "greedy":
        return scores.to(torch.float32, copy=True).argmax(-1, keepdim=True)
    scores = torch.empty_like(scores, dtype=torch.float32)
    if form == "top-k":
        return scores.topk(rng.choice((2, 8, 20, 40, 50, 50, 64, 200)))
    return scores.sort() if form == "top-p" else getattr(scores, form)(-1)


def experts(rng: random.Random, setting: Setting) -> Tensor:
    """Draw the calls that copy each token's experts out of all the weights, and apply them to it alone."""
    count = rng.choice((4, 8, 8, 16, 32, 40, 60, 64, 128))
    chosen = min(rng.choice((1, 2, 2, 4, 6, 8, 8)), count // 2) * min(batch(rng), batch(rng))
    model, inner = width(rng, 512, 6144), width(rng, 256, 32_768 // count + 1024)
    shape = (2 * inner, model) if rng.random() < 0.5 else (model, inner)
    weights = setting.tensor(count, *shape)[torch.empty(chosen, dtype=torch.int64, device="meta")]
    if rng.random() < 0.15:  # Some models keep their experts the other way round.
        return torch.bmm(setting.tensor(chosen, 1, shape[0]), weights)
    return torch.bmm(weights, setting.tensor(chosen, shape[1], 1))


Part = Callable[[random.Random, Setting], Any]
PARTS: dict[Part, float] = {attention: 32, prompt_attention: 5, projection: 25, logits: 6, cache_update: 12}
PARTS |= {repeated_heads: 6, token_choice: 8, experts: 6}


def decoding_layer(rng: random.Random, precision: str) -> list[Op]:
    """Draw one part of a generation, and return its operators."""
    part, seed, setting = draws.weighted(rng, PARTS), rng.random(), Setting(precision, "nchw")
    return setting.ops(lambda: part(random.Random(seed), setting))  # The tracer may call it twice.
