"""Gives results and gradients the memory order that they have on CUDA, where PyTorch's meta kernels say otherwise."""

from ..arguments import BatchNorm, Conv, Recurrent
from ..kinds import CELLS, PADS
from ..op import Op
from ..tensor import Ints, TensorSpec, contiguous_strides, elementwise_strides, packed_strides

_FOLLOW_INPUT = frozenset(
    """avg_pool2d max_pool2d_with_indices max_pool3d_with_indices _adaptive_avg_pool2d adaptive_max_pool2d
    upsample_nearest2d _upsample_nearest_exact2d upsample_bilinear2d upsample_bicubic2d upsample_nearest3d
    upsample_trilinear3d""".split()
)
_CONTIGUOUS = frozenset(
    (*PADS, *CELLS, *"pixel_shuffle pixel_unshuffle roll masked_fill native_dropout_backward".split())
)
_LAST_INPUT_LEADS = frozenset(("threshold_backward", "leaky_relu_backward"))


def with_cuda_strides(op: Op) -> Op:
    """Correct the strides of the outputs of an operator that allocates them."""
    return op._replace(outputs=tuple(output._replace(strides=_strides(op, output)) for output in op.outputs))


def _strides(op: Op, output: TensorSpec) -> Ints:
    name, kind, shape = op.base_name, op.kind, output.shape
    if kind == "conv":
        return _dense(output, output.dtype != "float64" and Conv.of(op).channels_last).strides
    pads = op.args[1] if name == "constant_pad_nd" else ()
    if name in _FOLLOW_INPUT or any(pad > 0 for pad in pads):
        return _dense(output, op.inputs[0].suggests_channels_last).strides
    if kind == "batch_norm" and shape == (source := BatchNorm.of(op).input).shape:
        own_kernel = source.is_dense and not _uses_cudnn(op)
        return source.strides if own_kernel else _dense(output, source.suggests_channels_last).strides
    if name == "cat":
        return _dense(output, all(tensor.suggests_channels_last for tensor in op.inputs)).strides
    if op.traits.contiguous_output or name in _CONTIGUOUS:
        return contiguous_strides(shape)
    if name in _LAST_INPUT_LEADS:
        return elementwise_strides(shape, op.inputs[::-1])
    if kind == "elementwise" and not name.startswith("glu") and op.inputs and shape:
        scalar_operand = name in ("add", "sub", "mul", "div", "rsub") and len(op.inputs) == 1
        return elementwise_strides(shape, op.inputs + (TensorSpec((), (), output.dtype),) * scalar_operand)
    return output.strides


def gradient_spec(forward: Op, index: int, grad: TensorSpec) -> TensorSpec:
    """Return the gradient of one of `forward.inputs`, given that of its result."""
    source, kind = forward.inputs[index], forward.kind
    if kind == "conv":
        return _dense(source, Conv.of(forward).channels_last)
    if kind == "attention" and index < 3:
        return _in_attention_order(source.shape, source)
    if kind == "recurrent" and index == 0 and Recurrent.of(forward).batch_first:  # cuDNN puts the steps first.
        return TensorSpec(source.shape, packed_strides(source.shape, (2, 0, 1)), source.dtype)
    if kind == "batch_norm" and index == 0 and not ((norm := BatchNorm.of(forward)).training and _uses_cudnn(forward)):
        return _dense(source, norm.training and source.is_channels_last and not source.is_contiguous)
    follows = forward.base_name in _FOLLOW_INPUT
    if kind == "upsample":
        return _dense(source, follows and "bicubic" not in forward.name and grad.suggests_channels_last)
    return _dense(source, (kind == "batch_norm" or follows) and source.suggests_channels_last)


def _dense(tensor: TensorSpec, channels_last: bool) -> TensorSpec:
    return TensorSpec.dense(tensor.shape, tensor.dtype, channels_last and len(tensor.shape) in (4, 5))


def _uses_cudnn(op: Op) -> bool:
    """Whether a batch norm goes to cuDNN, which wants float32 parameters, rather than to PyTorch's own kernels."""
    norm = BatchNorm.of(op)
    has_parameters = norm.weight is not None and norm.bias is not None and norm.weight.dtype in ("float32", "float64")
    return has_parameters and norm.input.dtype != "bfloat16" and len(norm.input.shape) >= 3


def attention_output(query: TensorSpec, value: TensorSpec) -> TensorSpec:
    """Return the result of a fused attention call."""
    shape = (*query.shape[:-1], value.shape[-1])
    if query.item_bytes == 2 and query.shape[-1] % 8:  # Flash attention pads the heads, and returns a slice.
        return TensorSpec(shape, contiguous_strides((*shape[:-1], -(-shape[-1] // 8) * 8)), query.dtype)
    return _in_attention_order(shape, query)


def _in_attention_order(shape: Ints, like: TensorSpec) -> TensorSpec:
    """Lay a tensor out as attention does: like its operand in 16 bits, and with heads inside tokens in float32."""
    by_stride = sorted((3, 2, 1, 0), key=lambda dim: like.strides[dim] or like.span)
    return TensorSpec(shape, packed_strides(shape, by_stride if like.item_bytes == 2 else (3, 1, 2, 0)), like.dtype)
