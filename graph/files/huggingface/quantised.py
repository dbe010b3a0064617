"""Reads a config's `quantization_config`, and marks the layers that it keeps in one of the 8-bit precisions."""

from fnmatch import fnmatchcase
from typing import Any

from ...notice import Notice
from ...pytorch.quantise import STORED_PRECISION, linear_layers
from .config import parts_of

_SUBJECT = "quantization_config"
_METHODS = {"fp8": "fp8", "fbgemm_fp8": "fp8"}
_TORCHAO = {"Float8DynamicActivationFloat8WeightConfig": "fp8", "Int8DynamicActivationInt8WeightConfig": "int8"}
_COMPRESSED = {"float8": "fp8", "int8": "int8"}


def take_quantisation(config: Any) -> Any:
    """Remove the quantisation from a config and its parts, and return its settings, or None if it has none."""
    found = [vars(part).pop(_SUBJECT, None) for part in parts_of(config)]
    return next(filter(None, found), None)


def precision_of(settings: Any) -> str | None:
    """Return "fp8" or "int8" if both the weights and the activations have that format, and otherwise None."""
    method = _field(settings, "quant_method")
    if method == "torchao":
        kind = _field(settings, "quant_type")
        return _TORCHAO.get(str(_field(kind, "default", "_type") or type(kind).__name__))
    if method == "compressed-tensors" and isinstance(groups := _field(settings, "config_groups"), dict):
        operands = [_field(group, name) for group in groups.values() for name in ("weights", "input_activations")]
        formats = {f"{_field(operand, 'type')}{_field(operand, 'num_bits')}" for operand in operands}
        return _COMPRESSED.get(formats.pop()) if len(formats) == 1 else None
    return _METHODS.get(method) if isinstance(method, str) else None


def mark_layers(model: Any, settings: Any) -> Notice:
    """Mark the linear layers that have 8 bits, if any do. Return the notice that says what is predicted."""
    if not (precision := precision_of(settings)):
        weights = str(model.dtype).removeprefix("torch.")
        message = f"{_SUBJECT} is not modelled: this is the model with unquantised {weights} weights"
        return Notice("left_out", message, _SUBJECT)
    skipped = _field(settings, "modules_to_not_convert") or _field(settings, "ignore")
    patterns = [_as_glob(str(name)) for name in skipped] if isinstance(skipped, list | tuple) else []
    layers = set(linear_layers(model)) - {model.get_output_embeddings()}
    for name, module in model.named_modules():
        if module in layers and not any(fnmatchcase(f".{name}.", pattern) for pattern in patterns):
            setattr(module, STORED_PRECISION, precision)
    message = (
        f"{_SUBJECT} is taken to mean {precision} with a scale for each row, unless you name a precision or train."
        " Its own kernels may differ, and weights outside linear layers, such as those of experts, stay in bfloat16"
    )
    return Notice("left_out", message, _SUBJECT)


def _as_glob(name: str) -> str:
    """Match a module by some whole parts of its name. Of a regular expression, only `.*` is understood."""
    return "*." + name.removeprefix("re:").replace(".*", "*").replace("\\", "").strip("^$.") + ".*"


def _field(settings: Any, *path: str) -> Any:
    """Look up nested settings, which are dicts in a file and may be objects in Python. A missing one is None."""
    for name in path:
        settings = settings.get(name) if isinstance(settings, dict) else getattr(settings, name, None)
    return settings
