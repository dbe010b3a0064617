"""Views that name the arguments of an operator, as in `Conv.of(op).groups`.

A view's fields are the leading arguments of the operator's ATen schema, in that order and under those names.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from .tensor import Ints, TensorSpec


class HasArguments(Protocol):  # Stands for `Op`, whose module imports this one.
    @property
    def forward_args(self) -> tuple[Any, ...]: ...


class View:
    __match_args__: ClassVar[tuple[str, ...]] = ()  # The names of the fields, which `dataclass` fills in.

    @classmethod
    def of(cls, op: HasArguments) -> Self:
        """Name the arguments of an operator. For a gradient, they are those of its forward operator."""
        return cls(*op.forward_args[: len(cls.__match_args__)])


@dataclass
class Conv(View):
    input: TensorSpec
    weight: TensorSpec
    bias: TensorSpec | None
    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int

    @property
    def depthwise(self) -> bool:
        return 1 < self.groups == self.input.shape[1]

    @property
    def channels_last(self) -> bool:
        """Whether it and its gradients run in that format."""
        return self.input.suggests_channels_last or self.weight.suggests_channels_last


@dataclass
class Attention(View):
    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    attn_mask: TensorSpec | None
    dropout_p: float
    is_causal: bool
    scale: float | None = None
    enable_gqa: bool = False


@dataclass
class Recurrent(View):
    input: TensorSpec
    hx: Any  # The first hidden state. An LSTM has a pair: that and the first cell state.
    params: tuple[TensorSpec, ...]
    has_biases: bool
    num_layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool


@dataclass
class BatchNorm(View):
    input: TensorSpec
    weight: TensorSpec | None
    bias: TensorSpec | None
    running_mean: TensorSpec | None
    running_var: TensorSpec | None
    training: bool


@dataclass
class LayerNorm(View):
    input: TensorSpec
    normalized_shape: Ints


@dataclass
class GroupNorm(View):
    input: TensorSpec
    weight: TensorSpec | None
    bias: TensorSpec | None
    N: int
    C: int
    HxW: int
    group: int


@dataclass
class Cat(View):
    tensors: tuple[TensorSpec, ...]
    dim: int


@dataclass
class TopK(View):
    input: TensorSpec
    k: int
    dim: int
    largest: bool
    sorted: bool


@dataclass
class Fft(View):
    input: TensorSpec
    dim: Ints
    normalization: int


@dataclass
class ScaledMatmul(View):
    input: TensorSpec
    mat2: TensorSpec
    scale_a: TensorSpec | None = None  # `_int_mm` has only the two operands.
    scale_b: TensorSpec | None = None
    bias: TensorSpec | None = None
    scale_result: TensorSpec | None = None
    out_dtype: str | None = None
    use_fast_accum: bool = False


@dataclass
class DeformConv(View):
    input: TensorSpec
    weight: TensorSpec
    offset: TensorSpec
    mask: TensorSpec
    bias: TensorSpec
    stride_h: int
    stride_w: int
    pad_h: int
    pad_w: int
    dilation_h: int
    dilation_w: int
    groups: int
    offset_groups: int
    use_mask: bool

    @classmethod
    def of(cls, op: HasArguments) -> Self:
        """Name the arguments of the operator or of its backward one, which has a gradient before them."""
        return cls(*op.forward_args[-len(cls.__match_args__) :])


@dataclass
class OptimizerStep(View):
    flat: TensorSpec  # Stands for all the parameters.
    sizes: Ints  # The elements of each.


@dataclass
class Fused(View):
    """A Triton kernel that Inductor makes of several operators. It has no ATen schema."""

    inputs: tuple[TensorSpec, ...]  # Where only a part of a tensor is read, that part as a vector.
    accesses: tuple[str, ...]  # For each input: "in_order", "indexed", "transposed" or "broadcast".
    taps: Ints  # For each input: how many of its elements are read for one of the loop.
    operators: tuple[str, ...]
    rows: int
    row_length: int  # The elements that are reduced to one. It is 1 in a pointwise kernel.
    along_memory: bool  # Whether a row's elements are neighbours.
    whole_rows: bool  # Whether rows follow each other in memory.
    width: int  # The size of the result's contiguous dimension.
