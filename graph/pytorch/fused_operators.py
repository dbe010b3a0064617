"""Records the operators that CUDA runs as one kernel or library call, and that the meta device would take apart."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from ..kinds import RECURRENT
from ..tensor import TensorSpec
from .attention import attention
from .convert import in_schema_order, map_tensors, spec_of, tensors_in
from .recorder import Recorder

aten = torch.ops.aten


def _rms_norm(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    source, shape, weight, _ = in_schema_order(aten.rms_norm.default, tuple(args), kwargs)
    fused = source.is_meta and (weight is None or (weight.is_meta and weight.dtype == source.dtype))
    if not fused or tuple(source.shape[-len(shape) :]) != tuple(shape):
        return func(*args, **kwargs)
    output = TensorSpec.dense(source.shape, spec_of(source).dtype)
    return recorder.fused(aten.rms_norm.default, args, kwargs, (output,))[0]


def _dropout(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Use the kernel that both draws the mask and applies it, which only a GPU has."""
    given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
    source, p, training = given["input"], given.get("p", 0.5), given.get("training", given.get("train", True))
    if training and not given.get("inplace") and 0 < p < 1 and source.is_meta and source.numel():
        return torch.native_dropout(source, p, True)[0]
    return func(*args, **kwargs)


def _group_norm(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    return func(args[0].contiguous(), *args[1:], **kwargs) if args else func(**kwargs)


def _recurrent(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    if kwargs or not args[0].is_meta:
        return func(*args, **kwargs)
    if not isinstance(args[3], bool):
        return _packed_recurrent(recorder, func, *args)
    if recorder.autocast.dtype is not None:  # cuDNN's autocast always picks float16.
        args = map_tensors(lambda t: t if t.dtype == torch.float64 else recorder.autocast.cast(t, torch.float16), args)
    source, first_states, *_, bidirectional, batch_first = args
    states = tensors_in(first_states)
    steps, batch = (source.shape[1], source.shape[0]) if batch_first else source.shape[:2]
    dtype = spec_of(source).dtype
    sequence = TensorSpec.dense((steps, batch, states[0].shape[-1] * (1 + bidirectional)), dtype)
    outputs = (sequence, *(TensorSpec.dense(state.shape, dtype) for state in states))
    output, *finals = recorder.fused(getattr(aten, func.__name__.partition(".")[0]).input, args, {}, outputs)
    return output.transpose(0, 1) if batch_first else output, *finals


def _packed_recurrent(
    recorder: Recorder, func: Any, tokens: torch.Tensor, batch_sizes: torch.Tensor, *rest: Any
) -> Any:
    """Run a packed sequence as its padded batch. cuDNN's time goes mostly by the steps, which both have."""
    steps, batch = len(batch_sizes), tensors_in(rest[0])[0].shape[1]
    padded = F.pad(tokens, (0, 0, 0, missing)) if (missing := steps * batch - len(tokens)) else tokens
    output, *finals = _recurrent(recorder, func, (padded.unflatten(0, (steps, batch)), *rest, False), {})
    return output.flatten(0, 1)[: len(tokens)], *finals


def _cell(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Run an LSTM or GRU cell as CUDA does: two matmuls, and one kernel for the biases and the gates."""
    name = func.__name__.partition(".")[0]
    source, state, w_ih, w_hh, *biases = in_schema_order(getattr(aten, name).default, tuple(args), kwargs)
    states = tensors_in([state])
    if not source.is_meta or any(each.shape != (len(source), w_hh.shape[1]) for each in states):
        return func(*args, **kwargs)
    results = getattr(aten, f"_thnn_fused_{name}")(source @ w_ih.t(), states[0] @ w_hh.t(), states[-1], *biases)
    return results[:2] if name == "lstm_cell" else results[0]


def _split_heads(recorder: Recorder, func: Any, args: Any, kwargs: Any) -> Any:
    """Record the step of the attention fast path that splits the heads, which has no meta kernel."""
    (batch, tokens, width), heads = args[0].shape, args[2]
    part = TensorSpec.dense((batch, heads, tokens, width // 3 // heads), spec_of(args[0]).dtype)
    return tuple(recorder.fused(aten._transform_bias_rescale_qkv.default, args, kwargs, (part,) * 3))


def _forms(name: str) -> list[Any]:
    """Return all that may stand for an operator in a call: its functions, itself and its overloads."""
    packet = getattr(aten, name)
    functions = [getattr(module, name) for module in (torch, F) if hasattr(module, name)]
    return [*functions, packet, *(getattr(packet, overload) for overload in packet.overloads() if overload != "out")]


FUSED_OPERATORS: dict[Any, Callable[[Recorder, Any, Any, Any], Any]] = {
    form: record
    for name, record in {
        "scaled_dot_product_attention": attention,
        "rms_norm": _rms_norm,
        "dropout": _dropout,
        "group_norm": _group_norm,
        "_transform_bias_rescale_qkv": _split_heads,
        **dict.fromkeys(RECURRENT, _recurrent),
        **dict.fromkeys(("lstm_cell", "gru_cell"), _cell),
    }.items()
    for form in _forms(name)
}
