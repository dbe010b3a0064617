"""Traces a few blocks of a sequence apart from the rest, so that the trace can serve every sequence that has them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from ...errors import TilewaveError, first_line
from ..block_list import Handover, TracedBlock
from ..config import RunConfig
from ..tensor import TensorSpec
from .convert import PLAIN_TYPES, meta_tensor, spec_of, tensors_in
from .inputs import weight_form
from .quantise import config_for_block
from .trace import trace_call
from .weightless import weightless

Factory = functools.partial[nn.Module]


def build_sequence(factories: Sequence[Factory]) -> nn.Module:
    try:
        return weightless(lambda: nn.Sequential(*(make() for make in factories)))
    except Exception as error:
        raise TilewaveError(f"a block cannot be built: {first_line(error)}") from error


def trace_block(factories: Sequence[Factory], source: Any, config: RunConfig, outer_tensors: set[int]) -> TracedBlock:
    """Trace some blocks as one. `source` is the handover of the block before, or the inputs of the whole sequence.

    `outer_tensors` has the ids of the tensors that the factories could reach before they ran.
    """
    model = build_sequence(factories)
    if inner := isinstance(source, Handover):
        with torch.inference_mode(False):
            source = (_value(source.form),)
    traced = trace_call(model, source, config_for_block(model, config), cast=not inner)
    graph = traced.after_passes()
    if inner:  # The whole sequence is called only once.
        first, *later = graph.host
        graph = dataclasses.replace(graph, host=(first._replace(modules=max(first.modules - 1, 0)), *later))
    nodes, weights = traced.graph.nodes, weight_form(model.modules())
    return TracedBlock(
        graph,
        len(factories),
        traced.inputs,
        _handover(traced.result) if len(set(graph.outputs)) == len(graph.outputs) else None,
        stands_alone=graph.capturable and not graph.notices and not graph.is_compiled,
        open_convolution=any(node.op.kind == "conv" and node.writes[0] in graph.outputs for node in nodes),
        opens_with_norm=any(node.op.kind == "batch_norm" and node.reads[0] in traced.inputs for node in nodes),
        weight_dtype=weights.dtype,
        weights_nhwc=weights.nhwc,
        borrowed=frozenset(outer_tensors.intersection(map(id, model.parameters()))),
    )


def _handover(result: Any) -> Handover | None:
    try:
        return Handover(_form(result)) if tensors_in(result) or type(result) is dict else None
    except TypeError:
        return None


def _form(value: Any) -> Any:
    kind = type(value)
    if kind is torch.Tensor and value.is_meta:
        return spec_of(value)
    if kind in (tuple, list, dict):
        return kind, tuple(map(_form, value.items() if kind is dict else value))
    if kind in PLAIN_TYPES or kind is float:
        return kind, value
    raise TypeError(kind)


def _value(form: Any) -> Any:
    if isinstance(form, TensorSpec):
        return _at_its_offset(form)
    kind, content = form
    return kind(map(_value, content)) if kind in (tuple, list, dict) else content


def _at_its_offset(spec: TensorSpec) -> torch.Tensor:
    skipped = spec.offset_bytes // spec.item_bytes
    if not skipped:
        return meta_tensor(spec)
    memory = meta_tensor(TensorSpec.dense((skipped + spec.span,), spec.dtype))
    return memory.as_strided(spec.shape, spec.strides, skipped)
