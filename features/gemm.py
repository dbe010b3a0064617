"""Describes convolutions, matrix products and attention, each as a batch of `m` x `n` results summed over `k`."""

import math

from ..graph.arguments import Attention, Conv, DeformConv, ScaledMatmul
from ..graph.op import Op
from ..graph.tensor import TensorSpec
from .access import Row, alignment
from .numerical import DIRECT_EFFICIENCY

PRODUCT_EFFICIENCY = 0.7  # The share of the peak rate that a guess assumes for a matrix product.
_MAX_IMAGES_A_PASS = 32  # A deformable convolution takes the largest divisor of the batch that is no larger.


def gemm_sizes(batch: int, m: int, n: int, k: int, m_per_image: int) -> Row:
    sizes = {"gemm_batch": batch, "m": m, "n": n, "k": max(k, 1), "m_per_image": m_per_image}
    return sizes | {
        "m_align": alignment(m),
        "n_align": alignment(n),
        "k_align": alignment(k),
        "flops": 2 * batch * m * n * k,
    }


def conv(op: Op) -> Row:
    call, y = Conv.of(op), op.outputs[0]
    x, weight, groups, stride, padding = call.input, call.weight, call.groups, max(call.stride), max(call.padding)
    (batch, c_in), c_out = x.shape[:2], y.shape[1]
    taps, pixels_in, pixels_out = (math.prod(tensor.shape[2:]) for tensor in (weight, x, y))
    nhwc = call.channels_last

    def needs_copy(tensor: TensorSpec) -> bool:
        return not (tensor.is_channels_last if nhwc else tensor.is_contiguous)

    row = gemm_sizes(groups, batch * pixels_out, c_out // groups, c_in // groups * taps, pixels_out)
    if call.transposed:
        row["flops"] = 2 * x.numel * c_out // groups * taps
    return row | {
        "batch": batch,
        "c_in": c_in,
        "c_out": c_out,
        "c_in_per_group": c_in // groups,
        "c_in_align": alignment(c_in),
        "c_out_align": alignment(c_out),
        "group_in_align": alignment(c_in // groups),
        "channel_align": alignment(c_in // groups * x.item_bytes, c_out // groups * x.item_bytes),
        "c_out_over_c_in": c_out / max(c_in, 1),
        "c_in_fill_32": c_in / max(-(-c_in // 32) * 32, 1),
        "c_in_fill_64": c_in / max(-(-c_in // 64) * 64, 1),
        "pixels_in": pixels_in,
        "pixel_align": alignment(pixels_out * x.item_bytes),
        "width_in": x.shape[-1],
        "width_out": y.shape[-1],
        "width_align": alignment(y.shape[-1]),
        "height_out": y.shape[-2] if len(y.shape) > 3 else 1,
        "rank": len(x.shape) - 2,
        "taps": taps,
        "filter_width": weight.shape[-1],
        "filter_height": taps // weight.shape[-1],
        "stride": stride,
        "padding": padding,
        "same_padding": pixels_in == pixels_out,
        "dilation": max(call.dilation),
        "pointwise": taps == 1 and stride == 1 and padding == 0,
        "depthwise": call.depthwise,
        "transposed": call.transposed,
        "nhwc": nhwc,
        "bias": call.bias is not None,
        "copies_input": needs_copy(x),
        "copies_weight": needs_copy(weight),
        "start_align": alignment(16, x.offset_bytes),
        "a_bytes": x.nbytes,
        "b_bytes": weight.nbytes,
        "filter_depth": math.prod(weight.shape[2:-2]),
        "depth_out": math.prod(y.shape[2:-2]),
        "stride_volume": math.prod(call.stride),
        "pixel_growth": pixels_out / max(pixels_in, 1),
    }


def matmul(op: Op) -> Row:
    *addend, a, b = op.inputs
    use_gelu = op.args[-1]  # Only `_addmm_activation` has that.
    activation = 1 + use_gelu if op.base_name == "_addmm_activation" else 0
    row = _product(op, a, b, addend[0] if addend else None, activation)
    return row | {"complex": "complex" in a.dtype, "float64": a.dtype == "float64"}


def matmul_8bit(op: Op) -> Row:
    call = ScaledMatmul.of(op)
    return _product(op, call.input, call.mat2, call.bias, 0) | {
        "item_bytes": call.input.item_bytes,  # The operands set the rate, whatever the result's dtype.
        "out_item_bytes": op.outputs[0].item_bytes,
        "row_scales": any(scale is not None and scale.numel > 1 for scale in (call.scale_a, call.scale_b)),
        "fast_accumulation": call.use_fast_accum,
        "efficiency": PRODUCT_EFFICIENCY,
    }


def _product(op: Op, a: TensorSpec, b: TensorSpec, addend: TensorSpec | None, activation: int) -> Row:
    y = op.outputs[0]
    (m, k), n = a.shape[-2:], b.shape[-1]
    a_lead, b_lead = (max(tensor.strides[-2:]) * tensor.item_bytes for tensor in (a, b))
    return gemm_sizes(math.prod(y.shape[:-2]), m, n, k, m) | {
        "batched": len(y.shape) == 3,
        "bias": addend is not None,
        "full_addend": addend is not None and len(addend.shape) > 1,
        "activation": activation,
        "a_transposed": a.strides[-1] != 1,
        "b_transposed": b.strides[-1] != 1,
        "a_align": alignment(a_lead, a.offset_bytes),
        "b_align": alignment(b_lead, b.offset_bytes),
        "channel_align": alignment(a_lead, b_lead, n * y.item_bytes, a.offset_bytes, b.offset_bytes),
        "copies_input": any(1 not in tensor.strides[-2:] for tensor in (a, b)),
        "shared_operand": len(y.shape) == 3 and 0 in (a.strides[0], b.strides[0]),
        "m_over_n": m / max(n, 1),
        "k_over_area": k / math.sqrt(max(m * n, 1)),
        "a_bytes": a.nbytes,
        "b_bytes": b.nbytes,
    }


def deform_conv(op: Op) -> Row:
    """Describe a deformable convolution, which stores the taps of some images and multiplies them by the filter."""
    call, backward = DeformConv.of(op), op.base_name.endswith("backward")
    (batch, c_in, *_), (c_out, _, *size) = call.input.shape, call.weight.shape
    pixels, taps, groups = math.prod(call.offset.shape[2:]), math.prod(size), call.groups
    images = max(count for count in range(1, _MAX_IMAGES_A_PASS + 1) if batch % count == 0)
    row = gemm_sizes(groups, images * pixels, c_out // groups, c_in // groups * taps, pixels)
    return row | {
        "flops": 2 * (1 + backward) * batch * pixels * call.weight.numel,
        "gradient": backward,
        "passes": batch // images,
        "products": batch // images * groups,
        "c_in": c_in,
        "taps": taps,
        "stride": call.stride_w,
        "width_out": call.offset.shape[-1],
        "sampled_bytes": batch * pixels * c_in * taps * call.input.item_bytes,
        "channels_an_offset": c_in // call.offset_groups,
        "mask": call.use_mask,
        "copies_input": not call.input.is_contiguous,
        "efficiency": DIRECT_EFFICIENCY,
    }


def causal_share(queries: float, keys: float) -> float:
    """Return the share of attention's scores that lie on or below the diagonal, which a causal mask keeps."""
    side = min(queries, keys)
    return (side * (side + 1) / 2 + (queries - side) * keys) / max(queries * keys, 1)


def attention(op: Op) -> Row:
    call = Attention.of(op)
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    (queries, depth), keys, heads = query.shape[-2:], key.shape[-2], math.prod(query.shape[:-2])
    return gemm_sizes(heads, queries, keys, depth + value.shape[-1], queries) | {
        "depth": depth,
        "depth_align": alignment(depth),
        "value_depth": value.shape[-1],
        "rank": len(query.shape),
        "heads": query.shape[-3] if len(query.shape) > 2 else 1,
        "causal": call.is_causal,
        "mask": 0 if mask is None else 1 if mask.dtype == "bool" else 2,
        "mask_bytes": 0 if mask is None else mask.nbytes,
        "mask_elements": 0 if mask is None else mask.numel,
        "grouped": key.shape[:-2] != query.shape[:-2],
        "unit_stride": all(tensor.strides[-1] == 1 for tensor in (query, key, value)),
        "contiguous": query.is_contiguous,
        "score_bytes": heads * queries * keys * 4,
        "a_bytes": query.nbytes,
        "b_bytes": key.nbytes + value.nbytes,
        "dropout": call.dropout_p > 0,
    }
