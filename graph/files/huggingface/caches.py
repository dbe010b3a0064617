"""Makes the caches of transformers, and gives a traced one another length without running the steps between."""

import copy
from typing import Any

import torch
from torch import Tensor

from ....errors import TilewaveError, import_extra
from ...memory import allocated
from ...pytorch.holders import within

_GROWING = {"keys": -2, "values": -2, "indexer_keys": 1}  # A layer's tensors that grow, and along which axis.
_COUNTERS = ("cumulative_length", "cumulative_length_int")  # In which a sliding layer counts all the tokens so far.


def new_cache(model: Any, capacity: int | None) -> Any:
    """Return the empty cache that `generate` would make: a static one for `capacity` tokens, or else a growing one.

    A model with a cache of its own kind gets None, and makes one in its first call.
    """
    if not model._supports_default_dynamic_cache():
        if capacity:
            raise TilewaveError(f"{type(model).__name__} still makes a cache of its own kind")
        return None
    transformers, text = import_extra("transformers"), model.config.get_text_config(decoder=True)
    cache = transformers.StaticCache(text, capacity) if capacity else transformers.DynamicCache(config=text)
    if model.config.is_encoder_decoder:  # The decoder's sliding windows do not apply to the encoder's result.
        return transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    return cache


def layers_of(cache: Any) -> list[Any]:
    """Return the layers that decoding adds to, which leaves out those for an encoder's result."""
    return list(getattr(getattr(cache, "self_attention_cache", cache), "layers", ()))


def capacity_of(cache: Any) -> int:
    """Return the tokens that a static cache has room for, or 0 for any other."""
    return max((getattr(layer, "max_cache_len", 0) for layer in layers_of(cache)), default=0)


def tensors_of(cache: Any) -> list[Tensor]:
    return [item for item in within(cache) if isinstance(item, Tensor) and item.is_meta]


def bytes_of(cache: Any) -> int:
    return sum(allocated(tensor.nbytes) for tensor in tensors_of(cache) if tensor.dim())


def windows_of(cache: Any) -> set[int]:
    """Return the lengths at which the cache's sliding layers are full."""
    return {layer.get_max_length() for layer in layers_of(cache) if getattr(layer, "is_sliding", False)}


def has_own_layers(cache: Any) -> bool:
    """Say whether the cache has layers of the model's own, which may grow in ways that `at_length` does not know."""
    return any(not type(layer).__module__.endswith(".cache_utils") for layer in layers_of(cache))


def at_length(cache: Any, tokens: int) -> Any:
    """Return a copy of a filled cache as it is after this many tokens."""
    cache = copy.deepcopy(cache, {id(tensor): tensor.new_empty(tensor.shape) for tensor in tensors_of(cache)})
    for layer in layers_of(cache):
        state = vars(layer)
        state |= {name: tokens for name in _COUNTERS if isinstance(state.get(name), int)}
        if isinstance(state.get("cumulative_length"), Tensor):  # With a value, which a model such as OPT reads.
            state["cumulative_length"] = torch.tensor(tokens)
        if "max_cache_len" in state:  # A static layer has its full size from the start.
            continue
        kept = min(tokens, layer.sliding_window - 1) if getattr(layer, "is_sliding", False) else tokens
        for name, axis in _GROWING.items():
            if isinstance(tensor := state.get(name), Tensor) and tensor.dim() > 1:
                shape = list(tensor.shape)
                shape[axis] = kept
                state[name] = tensor.new_empty(shape)
    return cache


def take_back(layer: Any, keys: Tensor, values: Tensor) -> None:
    """Undo a layer's last token, given the keys and values that it had before."""
    layer.keys, layer.values = keys, values
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length -= 1  # In place if it is a tensor, so a CUDA graph repeats it.
    if hasattr(layer, "cumulative_length_int"):
        layer.cumulative_length_int -= 1
