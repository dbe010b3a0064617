"""Describes how a network runs."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from ..errors import TilewaveError, check_choice
from .operators.attention import BUNDLED_PYTORCH
from .operators.optimizers import OPTIMIZERS


class Precision(NamedTuple):
    """The PyTorch settings behind the name of a precision."""

    dtype: str | None  # What the model and its float inputs are cast to; None leaves them.
    conv_tf32: bool = True  # Also recurrent layers, which cuDNN runs.
    matmul_tf32: bool = False
    autocast: str | None = None
    linear: str | None = None  # The 8-bit dtype of the weights and inputs of linear layers.


PRECISIONS = {
    "fp32": Precision("float32"),
    "tf32": Precision("float32", matmul_tf32=True),
    "strict-fp32": Precision("float32", conv_tf32=False),
    "fp16": Precision("float16"),
    "bf16": Precision("bfloat16"),
    "amp-fp16": Precision("float32", autocast="float16"),
    "amp-bf16": Precision("float32", autocast="bfloat16"),
    "fp8": Precision("bfloat16", linear="float8_e4m3fn"),
    "int8": Precision("bfloat16", linear="int8"),
}
LAYOUTS = ("nchw", "nhwc")
MODES = ("graph", "eager")


@dataclass(frozen=True)
class RunConfig:
    """How a network runs. `Predictor.predict` explains each field. Making an invalid one raises."""

    precision: str | None = None  # None leaves the model as it stands.
    layout: str | None = None  # Likewise.
    fold_bn: bool = False
    cudnn_benchmark: bool = False
    mode: str = "graph"
    train: bool = False
    optimizer: str | None = None
    compile: bool | None = None  # None compiles the modules that are wrapped in `torch.compile`.
    pytorch: str = BUNDLED_PYTORCH  # The version whose choice of kernels is followed. A GPU's profile sets it.

    def __post_init__(self) -> None:
        for switch in ("fold_bn", "cudnn_benchmark", "train"):
            object.__setattr__(self, switch, bool(getattr(self, switch)))
        if self.compile not in (None, False, True):
            raise TilewaveError(f"compile must be True, False or None, got {self.compile!r}: modes are not modelled")
        if self.precision is not None:
            check_choice("precision", self.precision, PRECISIONS)
        if self.layout is not None:
            check_choice("layout", self.layout, LAYOUTS)
        check_choice("mode", self.mode, MODES)
        if self.optimizer is not None:
            named = self.optimizer if isinstance(self.optimizer, str) else f"{type(self.optimizer).__name__}(...)"
            check_choice("optimizer", named, OPTIMIZERS)
            if not self.train:
                raise TilewaveError("an optimizer needs a training step: add train=True, or --train")
        if self.train and self.arithmetic.linear:
            raise TilewaveError(f"{self.precision} is modelled for inference only: train in bf16 or amp-bf16")
        if self.train and self.fold_bn:
            raise TilewaveError("batch norms can be folded for inference only: leave out fold_bn or train")

    @property
    def arithmetic(self) -> Precision:
        """The dtypes and TF32 flags that `precision` names. Without one, the flags are only PyTorch's defaults."""
        return Precision(None) if self.precision is None else PRECISIONS[self.precision]

    def keywords(self, *without: str) -> dict[str, Any]:
        """Return the keywords of `Predictor.predict`, as reports show them: the newer ones only if they are set."""
        unset = (name for name in ("cudnn_benchmark", "compile") if getattr(self, name) == getattr(RunConfig, name))
        hidden = *without, *unset, "pytorch"
        return {name: value for name, value in vars(self).items() if name not in hidden}
