"""Turns a candidate into a chain of traced blocks. Block lists share their blocks, which are traced once."""

import functools
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...errors import TilewaveError
from ...graph.block_list import TracedBlock, is_block_list
from ...graph.cache import Cache
from ...graph.config import RunConfig
from ...graph.graph import Graph
from ...graph.misses import MissError, log_miss
from ...graph.passes.pipeline import apply_passes
from .compiled_chains import ChainCompiler

if TYPE_CHECKING:
    from ...graph.pytorch.reuse.seen import SeenCalls
    from ...graph.pytorch.snapshots import Slot
    from .block_keys import BlockKeys

_MAX_CACHED_NODES = 400_000

Chain = Sequence[TracedBlock]


class TraceCache:
    """The blocks and submodules that a predictor has traced, and the variables that blocks were seen to change."""

    def __init__(self) -> None:
        self.blocks: Cache[TracedBlock] = Cache(_MAX_CACHED_NODES)
        self.counters: set[Slot] = set()
        self.compiler = ChainCompiler()

    @functools.cached_property
    def calls(self) -> "SeenCalls":
        from ...graph.pytorch.reuse.seen import SeenCalls

        return SeenCalls()


def _whole_graph(model: Any, inputs: Any, config: RunConfig, cache: TraceCache) -> Graph:
    if isinstance(model, Graph):
        if inputs is not None or config.precision is not None or config.layout is not None:
            raise TilewaveError(
                "a Graph has its inputs, precision and layout fixed: pass them to tilewave.trace instead"
            )
        if config.optimizer or (config.train and model.phases is None):
            raise TilewaveError("a Graph has its operators fixed: pass train and optimizer to tilewave.trace instead")
        return apply_passes(model, replace(config, train=True) if model.phases else config)  # A step refuses folding.
    from torch import nn

    from ...graph.files.trace import trace_with
    from ...graph.pytorch.blocks import build_sequence
    from ...graph.pytorch.environment import isolated
    from ...graph.pytorch.trace import trace_call

    if isinstance(model, list | tuple) and model and not is_block_list(model):
        odd = next(block for block in model if not isinstance(block, functools.partial))
        what = f"{odd.__name__}: write partial({odd.__name__})" if isinstance(odd, type) else f"a {type(odd).__name__}"
        raise TilewaveError(f"expected a torch.nn.Module or a list of functools.partial, got a list with {what}")
    if isinstance(model := build_sequence(model) if is_block_list(model) else model, nn.Module):
        traced = trace_call(model, inputs, config, seen=cache.calls)
        # Compiling makes thousands of short-lived records, and `isolated` pauses the garbage collector meanwhile.
        return isolated(traced.after_passes)() if config.compile or traced.wrapped else traced.after_passes()
    return trace_with(config, model, inputs)


class ChainTracer:
    """Traces candidates that are given at one time. Their blocks go to a cache that outlives it."""

    def __init__(self, cache: TraceCache, config: RunConfig) -> None:
        self._cache, self._config = cache, config
        self._block_config = replace(config, compile=False) if config.compile else config  # Kernels span blocks.

    def trace(self, model: Any, inputs: Any) -> Chain:
        """Trace a list block by block, but whole if that fails or might differ from its built sequence."""
        if is_block_list(model):
            try:
                chain = self._by_blocks(model, inputs)
                return self._cache.compiler.compiled(chain) if self._config.compile else chain
            except (MissError, TilewaveError) as miss:
                log_miss("the list of blocks as one module", miss)
        return (TracedBlock(_whole_graph(model, inputs, self._config, self._cache)),)

    @functools.cached_property
    def _keys(self) -> "BlockKeys":
        from .block_keys import BlockKeys

        return BlockKeys(self._cache.counters)

    @functools.cached_property
    def _options(self) -> Hashable:
        """All that blocks depend on, apart from their factories and inputs. A tuple hashes faster than a config."""
        from .block_keys import library_settings

        return *vars(self._block_config).values(), library_settings()

    def _by_blocks(self, factories: Sequence[Any], inputs: Any) -> Chain:
        if self._config.train:
            raise MissError("it is a training step")
        if not (source := _source_key(inputs)):
            raise MissError("its inputs are more than one shape or tensor")
        config, block_keys, cached, options = self._block_config, self._keys, self._cache.blocks, self._options
        keys = list(map(block_keys.of, factories))
        if not all(keys):
            index = keys.index(None)
            raise MissError(f"block {index} reaches {block_keys.doubt_about(factories[index])}")
        chain: list[TracedBlock] = []

        def traced(start: int, stop: int) -> TracedBlock:
            before = chain[-1].handover if chain else source, options
            if block := cached.get((before, *keys[start:stop])):
                return block
            from ...graph.pytorch.blocks import trace_block

            run = factories[start:stop]
            trace = functools.partial(trace_block, run, before[0] if chain else inputs, config)
            block, variables, keys_changed = block_keys.watch(run, trace)
            if keys_changed:
                keys[:] = map(block_keys.of, factories)
            if all(keys[start:stop]):
                cached.put((before, *keys[start:stop]), block, 2 + len(block.graph.nodes) + variables // 4)
            return block

        for index in range(len(keys)):
            if chain and chain[-1].handover is None:
                raise MissError(f"block {index - 1} returns tensors that share memory, or an object of another class")
            block = traced(index, index + 1)
            if config.fold_bn and chain and _may_fold_across(chain[-1], block):
                block = traced(index - chain.pop().length, index + 1)
            if not block.stands_alone:
                raise MissError(f"block {index} waits for the host, is compiled or has a warning")
            chain.append(block)
        if _share_weights(chain):
            raise MissError("two blocks share a weight")
        given = config.precision and config.layout
        if not given and isinstance(inputs, tuple | list) and not _first_reads_shape_alike(chain):
            raise MissError("a later block decides the input's dtype or layout: give both precision and layout")
        return chain


def _share_weights(chain: Chain) -> bool:
    """Whether two blocks read the same weight, which the second would then find in the GPU's cache."""
    borrowed = [weight for block in chain if block.borrowed for weight in block.borrowed]
    return len(set(borrowed)) < len(borrowed)


def _source_key(inputs: Any) -> Hashable:
    """Describe a shape or one tensor. Other inputs give None."""
    if isinstance(inputs, tuple | list) and all(type(size) is int for size in inputs):
        return tuple(inputs)
    import torch

    from ...graph.pytorch.convert import spec_of
    from ...graph.pytorch.inputs import is_shape

    if is_shape(inputs):
        return tuple(inputs), tuple(map(type, inputs))
    tensor = inputs[0] if isinstance(inputs, tuple | list) and len(inputs) == 1 else inputs
    return spec_of(tensor) if type(tensor) is torch.Tensor else None


def _may_fold_across(before: TracedBlock, block: TracedBlock) -> bool:
    """Whether a convolution is left open, for a batch norm in this block or, if it launches nothing, in a later one."""
    return before.open_convolution and block.stands_alone and (block.opens_with_norm or not block.graph.nodes)


def _first_reads_shape_alike(chain: Chain) -> bool:
    """Whether the first block alone gives a bare shape the dtype and memory order that all the weights would."""
    if chain[0].weight_dtype is None and any(block.weight_dtype not in (None, "float32") for block in chain):
        return False
    return chain[0].weights_nhwc or not any(block.weights_nhwc for block in chain)
