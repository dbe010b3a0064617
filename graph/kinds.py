"""The kinds of operators, and what the rest of tilewave needs to know about each.

A kind is a group of ATen operators that do the same sort of work, so they share a feature formula and a model. Other
code asks for a trait, as in `op.traits.tensor_cores`, and keeps no list of kinds. To add an operator or a kind, see
docs/how_it_works/architecture.md.
"""

import functools
from typing import Literal, NamedTuple

from .arguments import Attention, BatchNorm, Cat, Conv, Fft, Fused, GroupNorm, LayerNorm, OptimizerStep, Recurrent, View

UNKNOWN = "unknown"
GRADIENT = "_grad"  # Ends the names and kinds of the records that graph/operators/gradients.py describes.


class Kind(NamedTuple):
    """One kind of operator and its traits. Most kinds need only the first three fields."""

    name: str
    operators: str  # Their base names, separated by spaces.
    plural: str  # What a report calls them.
    view: type[View] = View  # Names the arguments, if the operators' schemas begin alike.
    like: str | None = None  # The kind that the GNN takes it for, if it has no feature of its own.
    gradient_of: str | None = None  # The kind of the forward operator.

    # How it computes.
    tensor_cores: bool = False  # It can use them.
    tf32_flag: Literal["conv", "matmul"] | None = None  # Which of PyTorch's two flags lets it use TF32.
    gemm: bool = False  # It is a batch of tiled matrix products, with the features `m`, `n` and `k`.
    weighted: bool = False  # It is a layer with an input and an output width. Surveys cover these kinds.
    exact_flops: bool = False  # Its FLOPs are a count, as with tensor cores, and not just a measure of effort.

    # How it is launched.
    kernel_choice: bool = False  # A library chooses among many kernels, so the collector records which ran.
    cudnn_benchmark: bool = False  # That flag can change its kernel.
    block_per_row: bool = False  # Its kernel gives each of the feature `rows` one block.
    launches_per_step: float = 0  # The least time of each of the feature `steps`, in launches of an empty kernel.
    waits_for_host: bool = False  # As it does to learn the size of its result. So no CUDA graph holds it.

    # How it uses memory.
    contiguous_output: bool = False  # On CUDA, apart from the operators that cuda_strides.py names.
    samples_input: bool = False  # It reads only about as much of its input as it writes.
    unread_input: int | None = None  # Which of `Op.inputs` only gives a gradient its shape.

    @property
    def counts_flops(self) -> bool:
        return self.tensor_cores or self.exact_flops


RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
# What follows the two matmuls of an LSTM or GRU cell on CUDA: one kernel for all the gates.
CELLS = tuple(f"_thnn_fused_{name}" for name in "lstm_cell gru_cell lstm_cell_backward_impl gru_cell_backward".split())
SCANS = ("cumsum", "cumprod", "logcumsumexp")
PADS = tuple(f"{mode}_pad{rank}d" for mode in ("reflection", "replication") for rank in (1, 2, 3))
# Elementwise operators, from the least arithmetic for each element to the most.
ELEMENTWISE_BY_COST = (
    """abs add addcmul bitwise_and bitwise_not bitwise_or bitwise_xor ceil clamp clamp_max clamp_min eq floor ge gt
    hardshrink hardtanh isinf isnan isneginf le leaky_relu lerp logical_and logical_not logical_or logical_xor lt
    maximum minimum mul nan_to_num ne neg _prelu_kernel relu round rsub sgn sign softshrink sub threshold trunc
    where hardshrink_backward hardsigmoid_backward hardtanh_backward leaky_relu_backward mse_loss_backward
    native_dropout_backward _prelu_kernel_backward sigmoid_backward softshrink_backward tanh_backward
    threshold_backward bitwise_left_shift bitwise_right_shift complex copysign fmax fmin frac
    heaviside huber_loss huber_loss_backward isposinf mse_loss signbit smooth_l1_loss smooth_l1_loss_backward
    _conj_physical""",
    """addcdiv div exp exp2 hardsigmoid hardswish pow reciprocal rsqrt sqrt hardswish_backward
    binary_cross_entropy_backward""",
    "celu elu expm1 log log10 log1p log2 sigmoid silu tanh elu_backward log_sigmoid_backward silu_backward",
    """cos erf erfc floor_divide fmod gelu logit remainder sin gelu_backward softplus_backward binary_cross_entropy
    hypot logit_backward xlogy polar""",
    """acos asin atan atan2 cosh erfinv log_sigmoid_forward mish sinh softplus tan mish_backward acosh asinh atanh
    logaddexp angle sinc""",
)
ELEMENTWISE_COST = {name: cost for cost, names in enumerate(ELEMENTWISE_BY_COST) for name in names.split()}

# fmt: off
KINDS = {kind.name: kind for kind in (
    # Layers that cuDNN, cuBLAS or an attention library runs.
    Kind("conv", "convolution", "convolutions", Conv,
         tensor_cores=True, tf32_flag="conv", gemm=True, weighted=True, kernel_choice=True, cudnn_benchmark=True),
    Kind("matmul", "mm addmm _addmm_activation bmm baddbmm", "matmuls",
         tensor_cores=True, tf32_flag="matmul", gemm=True, weighted=True, kernel_choice=True, contiguous_output=True),
    Kind("attention", "scaled_dot_product_attention", "attention", Attention,
         tensor_cores=True, gemm=True, kernel_choice=True),
    Kind("recurrent", " ".join(RECURRENT), "recurrent layers", Recurrent,
         tensor_cores=True, tf32_flag="conv", launches_per_step=1 / 4),
    # Operators that are mostly bound by memory.
    Kind("batch_norm", "batch_norm", "batch norms", BatchNorm),
    Kind("layer_norm", "native_layer_norm rms_norm", "layer norms", LayerNorm,
         block_per_row=True, contiguous_output=True),
    Kind("group_norm", "native_group_norm", "group norms", GroupNorm, block_per_row=True, contiguous_output=True),
    Kind("softmax", "_softmax _log_softmax", "softmax", block_per_row=True, contiguous_output=True),
    Kind("pool", """avg_pool2d avg_pool3d max_pool2d_with_indices max_pool3d_with_indices _adaptive_avg_pool2d
         _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d""", "pooling", contiguous_output=True),
    Kind("elementwise", " ".join((*ELEMENTWISE_BY_COST, *CELLS, "glu glu_backward masked_fill")),
         "elementwise operators"),
    Kind("reduce", "mean sum amax amin max min argmax argmin any all prod var var_mean std std_mean linalg_vector_norm",
         "reductions"),
    Kind("copy", """clone copy _to_copy fill zero zeros ones full zeros_like ones_like full_like new_zeros new_ones
         new_full scalar_tensor arange linspace""", "copies"),
    Kind("cat", "cat stack", "concatenations", Cat),
    Kind("rearrange", f"""constant_pad_nd {" ".join(PADS)} pixel_shuffle pixel_unshuffle channel_shuffle roll flip
         rot90 repeat tril triu im2col col2im _transform_bias_rescale_qkv""", "rearrange"),
    Kind("upsample", """upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d
         upsample_linear1d upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d""", "upsample",
         contiguous_output=True),
    Kind("index", f"embedding index index_select gather {' '.join(SCANS)}", "index", samples_input=True),
    # Kinds that the GNN takes for one of those above.
    Kind("scatter", """index_put index_add index_copy index_fill scatter scatter_add scatter_reduce masked_scatter
         nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward""", "scatter", like="index"),
    Kind("random", "native_dropout bernoulli uniform normal rand rand_like randn randn_like", "random",
         like="elementwise"),
    Kind("optimizer", "sgd_step adamw_step", "the optimizer", OptimizerStep,
         like="elementwise", launches_per_step=1 / 3),
    Kind("sort", "sort topk", "sort", like="reduce"),
    Kind("select", "nonzero masked_select _unique2 unique_consecutive bincount histc torchvision::nms", "select",
         like="reduce", waits_for_host=True),
    Kind("sample", """grid_sampler_2d grid_sampler_3d torchvision::roi_align _embedding_bag _embedding_bag_forward_only
         _upsample_bilinear2d_aa _upsample_bicubic2d_aa""", "sample", like="index"),
    Kind("weight_norm", "_weight_norm_interface _weight_norm_interface_backward", "weight norm", like="reduce"),
    Kind("fused", "fused", "fused kernels", Fused, like="elementwise"),  # See graph/passes/inductor/.
    Kind("grouped_matmul", "_grouped_mm", "grouped matmul", like="matmul", tensor_cores=True),
    *(Kind(f"cudnn_{name}", f"cudnn::convolution_{name}", f"cudnn {name.replace('_', ' ')}",
           like="matmul", tensor_cores=True, gemm=True)
      for name in ("forward", "backward_data", "backward_filter")),  # See graph/operators/algorithms.py.
    Kind("matmul_8bit", "_scaled_mm _int_mm", "8-bit matmuls",
         like="matmul", tensor_cores=True, gemm=True, kernel_choice=True, contiguous_output=True),
    Kind("deform_conv", "torchvision::deform_conv2d torchvision::_deform_conv2d_backward", "deformable convolutions",
         like="conv", tensor_cores=True, tf32_flag="matmul", gemm=True, contiguous_output=True),
    Kind("fft", "_fft_r2c _fft_c2r _fft_c2c", "FFTs", Fft, like="reduce", exact_flops=True),
    Kind("linalg", """linalg_cholesky_ex cholesky_solve cholesky_inverse linalg_solve_triangular linalg_lu_factor_ex
         linalg_lu_solve _linalg_solve_ex linalg_inv_ex _linalg_det _linalg_slogdet linalg_qr _linalg_eigh
         _linalg_svd""", "solves and factorisations", like="recurrent", exact_flops=True, waits_for_host=True),
    Kind("distance", "_cdist_forward _cdist_backward _pdist_forward _pdist_backward", "distances",
         like="reduce", exact_flops=True),
    Kind("sample_backward", """grid_sampler_2d_backward grid_sampler_3d_backward torchvision::_roi_align_backward
         _embedding_bag_backward _upsample_bilinear2d_aa_backward _upsample_bicubic2d_aa_backward unfold_backward""",
         "gradients of sampling", like="index"),
    Kind("ctc", "_ctc_loss _ctc_loss_backward", "CTC losses", like="reduce", waits_for_host=True),
    Kind("fake_quant", """fake_quantize_per_tensor_affine_cachemask fake_quantize_per_channel_affine_cachemask
         _fake_quantize_per_tensor_affine_cachemask_tensor_qparams _fused_moving_avg_obs_fq_helper
         _fake_quantize_learnable_per_tensor_affine _fake_quantize_learnable_per_tensor_affine_backward
         _fake_quantize_learnable_per_channel_affine _fake_quantize_learnable_per_channel_affine_backward""",
         "fake quantisation", like="elementwise"),
)}
# fmt: on


def _add_gradient(forward: str, operators: str = "", *, name: str = "", unread_input: int | None = None) -> None:
    """Add the kind of a gradient: that of all the forward kind's operators, or of those given.

    It inherits the forward kind's traits, apart from those that hold only for the forward pass.
    """
    name, own = (name or forward) + GRADIENT, KINDS[forward]
    operators = " ".join(operator + GRADIENT for operator in (operators or own.operators).split())
    own = own._replace(name=name, operators=operators, gradient_of=forward, like=own.like or forward)
    own = own._replace(weighted=False, contiguous_output=False, samples_input=False, block_per_row=False)
    KINDS[name] = own._replace(unread_input=unread_input)


for _forward in "attention recurrent batch_norm layer_norm group_norm softmax pool".split():
    _add_gradient(_forward)
_add_gradient("upsample", unread_input=1)
_add_gradient("rearrange", " ".join(PADS), unread_input=1)
_add_gradient("index", "embedding", unread_input=1)
_add_gradient("conv", "convolution_data", name="conv_data", unread_input=1)
_add_gradient("conv", "convolution_filter", name="conv_filter", unread_input=2)

# Uses of a kind that run other kernels, and so have a model of their own. They share its features.
SPECIAL_USES = {"matmul_backward": "matmul", "matmul_complex": "matmul", "batch_norm_training": "batch_norm"}
_UNKNOWN_KIND = Kind(UNKNOWN, "", "operators without a model")
DIFFERENTIATED = frozenset(kind.gradient_of for kind in KINDS.values() if kind.gradient_of)


def traits_of(kind: str) -> Kind:
    """Return the record of a kind, which may be `UNKNOWN`."""
    return _UNKNOWN_KIND if kind == UNKNOWN else KINDS[kind]


@functools.cache
def base_name(name: str) -> str:
    """Drop the overload and the in-place mark: `add_.Tensor` gives `add`."""
    return name.partition(".")[0].removesuffix("_")


def forward_kind(kind: str) -> str:
    """Return the kind whose gradient this one is, or else the kind itself."""
    return traits_of(kind).gradient_of or kind


@functools.cache
def kind_of(name: str) -> str:
    """Return the kind of the operator that has this name."""
    return next((kind.name for kind in KINDS.values() if base_name(name) in kind.operators.split()), UNKNOWN)
