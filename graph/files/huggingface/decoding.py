"""Traces the two steps of transformers' greedy `generate`: reading the prompt, and decoding one more token."""

import copy
import inspect
import itertools
import os
from collections import OrderedDict
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ....errors import TilewaveError
from ...config import RunConfig
from ...graph import Graph
from ...notice import Notice
from ...pytorch.trace import trace_call
from ..common.axes import BATCH, SEQ_LEN
from . import caches
from .config import HUGGING_FACE, is_config, own_config, parts_of, read_config
from .inputs import DECODER_SEQ_LEN, OpenedConfig
from .positions import positions_of
from .reader import open_config

_AUTO_CLASSES = tuple(f"AutoModelFor{task}" for task in ("Seq2SeqLM", "SpeechSeq2Seq", "CausalLM", "ImageTextToText"))
_CACHE_NAMES = ("past_key_values", "cache_params", "state", "cache")  # Newer transformers has only the last.
_OWN_CACHE = Notice("own_cache", "the model has a cache of its own kind, whose growth may be missed", "cache")
_EXPERTS_BY_GPU = Notice(
    "assumed_branch", "transformers chooses how to run the experts by the GPU: assumed grouped matmuls", "experts"
)


class DecodingState(NamedTuple):
    """What one step hands to the next."""

    tokens: Tensor
    cache: Any
    encoded: Any  # The encoder's output record, or None.


class _Step(nn.Module):
    """Calls a model as `generate` does, and picks the likeliest tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, takes = model, inspect.signature(model.forward).parameters
        self.cache_name = next(name for name in _CACHE_NAMES if name in takes)
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
        self.has_alibi = hasattr(model.base_model, "build_alibi_tensor")

    def run(self, tokens: Tensor, cache: Any, encoded: Any) -> DecodingState:
        inputs = {"input_ids": tokens} if encoded is None else {"decoder_input_ids": tokens, "encoder_outputs": encoded}
        if self.has_alibi and (capacity := caches.capacity_of(cache)):  # The biases get their length from the mask.
            inputs["attention_mask"] = tokens.new_ones(len(tokens), capacity)
        outputs = self.model(**inputs, **{self.cache_name: cache}, **self.options, use_cache=True, return_dict=True)
        picked = outputs.logits[:, -1].to(torch.float32, copy=True).argmax(-1, keepdim=True)
        return DecodingState(picked, getattr(outputs, self.cache_name, cache), encoded)  # Not all return their cache.


def _with_tensors(state: DecodingState) -> tuple[list[Tensor], DecodingState]:
    """Put the tensors that outlive a step before its state, so that the tracer takes them for its results."""
    return [state.tokens, *caches.tensors_of(state.encoded), *caches.tensors_of(state.cache)], state


class _Prefill(_Step):
    def forward(self, inputs: dict[str, Tensor], capacity: int | None) -> Any:
        cache = caches.new_cache(self.model, capacity)
        if "decoder_input_ids" not in inputs:
            return _with_tensors(self.run(inputs["input_ids"], cache, None))
        prompt = {name: tensor for name, tensor in inputs.items() if name != "decoder_input_ids"}
        encoded = self.model.get_encoder()(**prompt, return_dict=True)
        return _with_tensors(self.run(inputs["decoder_input_ids"], cache, encoded))


class _Decode(_Step):
    def forward(self, tokens: Tensor, cache: Any, encoded: Any) -> Any:
        return _with_tensors(self.run(tokens, cache, encoded))


class _RepeatedDecode(_Step):
    """Decodes a token, and then takes it out of the cache again, so that every call does the same work."""

    def __init__(self, model: Any, cache: Any, encoded: Any) -> None:
        super().__init__(model)
        self.cache, self.cache_layers, self.encoded = cache, caches.layers_of(cache), encoded
        for index, tensor in enumerate(caches.tensors_of(encoded) + caches.tensors_of(cache)):
            self.register_buffer(f"cached_{index}", tensor)  # As buffers, they are cast with the model.

    def forward(self, tokens: Tensor) -> Any:
        before = [(layer.keys, layer.values) for layer in self.cache_layers]
        for layer in self.cache_layers:
            layer.device = tokens.device
        picked = self.run(tokens, self.cache, self.encoded).tokens
        after = [(layer.keys, layer.values) for layer in self.cache_layers]
        for layer, (keys, values) in zip(self.cache_layers, before, strict=True):
            caches.take_back(layer, keys, values)
        return picked, after


class TracedStep(NamedTuple):
    graph: Graph
    state: DecodingState  # After the step.


class LanguageModel:
    """A transformers model that can generate, from a module, a config or an `hf:` name."""

    def __init__(self, model: Any) -> None:
        self._opened, self._is_from_config = _opened(model), not isinstance(model, nn.Module)
        module: Any = self._opened.model
        takes_cache = inspect.signature(module.forward).parameters.keys() & set(_CACHE_NAMES)
        if not (module.can_generate() and takes_cache):
            raise TilewaveError(f"{type(module).__name__} does not generate tokens with a cache")
        self._positions, self._has_encoder = positions_of(module), module.config.is_encoder_decoder
        self._prefill, self._decode = _Prefill(module), _Decode(_for_decoding(module))

    def prompt_inputs(self, batch: int, prompt: int) -> tuple[dict[str, Tensor], int]:
        """Return the inputs of the first step, and how many of their tokens go to the decoder."""
        if not self._has_encoder:
            return {"input_ids": torch.empty(batch, prompt, dtype=torch.int64, device="meta")}, prompt
        sizes = {BATCH: batch, SEQ_LEN: prompt}
        if any(DECODER_SEQ_LEN in each.shape for each in self._opened.declared):
            sizes[DECODER_SEQ_LEN] = 1
        inputs = dict(self._opened.arguments(sizes))
        return inputs, inputs["decoder_input_ids"].shape[1]

    def check_length(self, prompt: int, new: int) -> list[Notice]:
        """Refuse more tokens than the model has positions for, or return a notice if it can still run them."""
        decoded = self.prompt_inputs(1, prompt)[1] + new - 1  # The last token is never fed back.
        return self._positions.check(max(prompt, decoded))

    def notices(self, state: DecodingState) -> list[Notice]:
        """Return what is doubtful about decoding from `state`."""
        notices = [_OWN_CACHE] * caches.has_own_layers(state.cache)
        return notices + [_EXPERTS_BY_GPU] * _runs_experts_by(self._opened.model, "auto")

    def prefill(self, inputs: dict[str, Tensor], capacity: int | None, config: RunConfig) -> TracedStep:
        """Trace the step that gives the first token. `capacity` is the length of a static cache."""
        try:
            traced = trace_call(self._prefill, (inputs, capacity), config)
        except TilewaveError as error:
            if not capacity:
                raise
            self.prefill(inputs, None, config)  # If this fails too, the cache is not the cause.
            raise TilewaveError(f"the model needs the dynamic cache. With a static one, {error}") from error
        state: DecodingState = traced.result[1]
        if not caches.bytes_of(state.cache):
            raise TilewaveError(f"{type(self._opened.model).__name__} fills no cache, so it is no decoder")
        # A new cache copies a few numbers from the host. That is no cause for a notice in a step that runs once.
        return TracedStep(replace(traced.after_passes(), capturable=True), state)

    def decode(self, state: DecodingState, tokens: int, config: RunConfig) -> TracedStep:
        """Trace the step that follows when the cache has seen this many tokens."""
        traced = trace_call(self._decode, tuple(state._replace(cache=caches.at_length(state.cache, tokens))), config)
        return TracedStep(traced.after_passes(), traced.result[1])

    def repeatable_step(self, batch: int, tokens: int, static: bool, prompt: int = 1) -> nn.Module:
        """Return the step after this many tokens as a module that holds its own cache, for timing in a CUDA graph.

        It runs the operators of `decode`, and with a static cache one more tiny kernel for each layer.
        `prompt` matters only to an encoder.
        """
        start = self.prefill(self.prompt_inputs(batch, prompt)[0], tokens + 1 if static else None, RunConfig("bf16"))
        cache = caches.at_length(start.state.cache, tokens)
        return _RepeatedDecode(_for_decoding(self.runnable()), cache, start.state.encoded)

    def runnable(self) -> Any:
        """Return a shallow copy of the model, without the hooks that only a trace needs."""
        model: Any = copy.copy(self._opened.model)
        if self._is_from_config:
            model._forward_pre_hooks = OrderedDict()
        return model


def _opened(model: Any) -> OpenedConfig:
    if isinstance(model, str | os.PathLike) and (name := os.fsdecode(model)).startswith(HUGGING_FACE):
        return open_config(read_config(name.removeprefix(HUGGING_FACE)), _AUTO_CLASSES)
    if is_config(model):
        return open_config(own_config(model), _AUTO_CLASSES)
    module = getattr(model, "_orig_mod", model)  # Inside `torch.compile`, whose wrapper `generate` passes by.
    if isinstance(module, nn.Module) and is_config(getattr(module, "config", None)) and hasattr(module, "can_generate"):
        return OpenedConfig(type(module).__name__, module, None, [])
    given = repr(os.fsdecode(model)) if isinstance(model, str | os.PathLike) else f"a {type(model).__name__}"
    raise TilewaveError(f"generating needs hf:NAME, hf:PATH, or a transformers config or model, got {given}")


def _runs_experts_by(model: Any, implementation: str) -> bool:
    return any(getattr(part, "_experts_implementation", None) == implementation for part in parts_of(model.config))


def _for_decoding(model: Any) -> Any:
    """Return the model as `generate` sets it up after the prompt, when it gathers each token's experts."""
    if not (_runs_experts_by(model, "grouped_mm") and hasattr(model, "_optimize_model_for_decode")):
        return model
    shared = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    model = copy.deepcopy(model, shared)
    model.set_experts_implementation("batched_mm")
    return model
