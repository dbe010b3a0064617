"""Draws what generating runs: its single operators, and whole decoding steps of random language models."""

import contextlib
import random
from typing import Any

from ...graph.kinds import UNKNOWN
from ...graph.op import Op
from ...graph.zoo.recipe import Recipe
from ..layers import decoding, draws
from ..plan.cost import rough_us, touched_bytes
from ..plan.items import Item

_MAX_OP_US = 20_000
_MAX_STEP_BYTES = 4_000_000_000
_TRIES = 20

# The types of transformers, with their weights among the draws.
_GROUPED = {"llama": 6, "qwen2": 2, "qwen3": 2, "mistral": 4, "gemma": 2, "gemma2": 1, "gemma3_text": 2, "phi3": 1.5}
_PLAIN = {"gpt2": 2, "gpt_neox": 2, "gpt_bigcode": 1.5}  # Their heads fill the model's width.
_MIXTURES = {"mixtral": 2, "qwen3_moe": 2, "olmoe": 1}
_SLIDING = ("mistral", "gemma2", "gemma3_text")


def is_affordable(op: Op) -> bool:
    """Say whether an operator leaves time and memory for the other workers."""
    return op.kind != UNKNOWN and touched_bytes(op) <= 1.1 * decoding.MAX_READ_BYTES and rough_us(op) <= _MAX_OP_US


def draw_decoding_ops(rng: random.Random, count: int) -> list[Op]:
    """Return the affordable operators of this many draws."""
    layers = (decoding.decoding_layer(rng, draws.weighted(rng, decoding.PRECISIONS)) for _ in range(count))
    return [op for layer in layers for op in layer if is_affordable(op)]


def draw_decoding_step(rng: random.Random) -> Item | None:
    """Draw a step that a CUDA graph can hold. Return None if there is none, as without transformers."""
    name = draws.weighted(rng, _GROUPED | _PLAIN | _MIXTURES)
    precision, cache = draws.weighted(rng, decoding.PRECISIONS), draws.weighted(rng, {"dynamic": 7, "static": 3})
    for _ in range(_TRIES):
        tokens = max(decoding.length(rng, 8192 if name in _PLAIN else 32_768), decoding.length(rng, 1024)) - 1
        sizes = tuple(_architecture(rng, name, tokens).items())
        recipe = Recipe("transformers", name, decoding.batch(rng), tokens, precision, "nchw", sizes, cache=cache)
        with contextlib.suppress(Exception):  # Each version of transformers rejects some sizes in its own way.
            if _fits(recipe):
                return Item(recipe, name)
    return None


def _fits(recipe: Recipe) -> bool:
    graph = recipe.trace()
    assert graph.memory
    # A worker holds the intermediate tensors twice: for the CUDA graph, and for plain calls.
    return graph.capturable and graph.memory.weight_bytes + 2 * max(graph.memory.live_bytes) <= _MAX_STEP_BYTES


def _architecture(rng: random.Random, name: str, tokens: int) -> dict[str, Any]:
    """Draw the settings of a config with few layers, whose positions reach just beyond `tokens`."""
    heads = decoding.heads(rng)
    while not 384 <= heads.queries * heads.size <= 8192:
        heads = decoding.heads(rng)
    width = heads.queries * heads.size
    if name in _GROUPED and rng.random() < 0.4:  # Pruning or design has parted the width from the heads.
        width = decoding.width(rng, max(256, width // 2), 2 * width)
        width = draws.rounded(width, heads.queries) if name in ("llama", "gemma2", "gemma3_text") else width
    inner = decoding.width(rng, 2 * width, 6 * width)
    config: dict[str, Any] = {"hidden_size": width, "num_attention_heads": heads.queries}
    config |= {"num_hidden_layers": draws.log_uniform(rng, 2, 10), "max_position_embeddings": tokens + 1}
    config |= {"vocab_size": decoding.vocabulary(rng), "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
    if name in _PLAIN:
        inner_name = "intermediate_size" if name == "gpt_neox" else "n_inner"
        return config | {inner_name: inner if rng.random() < 0.4 else 4 * width}
    config |= {"num_key_value_heads": heads.shared, "head_dim": heads.size, "intermediate_size": inner}
    if name in _SLIDING:
        config["sliding_window"] = 128 << rng.randrange(6) if name != "mistral" or rng.random() < 0.6 else None
    if name in _MIXTURES:
        count = rng.choice((4, 8, 8, 16, 32, 64))
        config |= {"num_local_experts" if name == "mixtral" else "num_experts": count}
        config |= {"num_experts_per_tok": min(rng.choice((1, 2, 2, 4, 8)), count // 2)}
        inner_name = "moe_intermediate_size" if name == "qwen3_moe" else "intermediate_size"
        config[inner_name] = draws.rounded(inner * 2 / count, rng.choice((8, 64, 128)))
    return config
