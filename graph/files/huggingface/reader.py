"""Builds a transformers model from its config, on the meta device."""

import copy
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ....errors import TilewaveError, first_line, import_extra
from ...notice import Notice
from ...pytorch.convert import tensors_in
from ...pytorch.environment import ignore_warnings
from ...pytorch.notes import note
from .config import ModelConfig, named_class, offline, parts_of
from .images import with_grid_on_host
from .inputs import OpenedConfig
from .positions import Positions, positions_of
from .quantised import mark_layers, precision_of, take_quantisation
from .scans import repeat_scans, scans_of

MAX_TENSORS = 100_000
_MAX_REAL_BYTES = 256 * 2**20


def open_config(given: ModelConfig, auto_classes: Sequence[str] = ()) -> OpenedConfig:
    """Build the model of a transformers config, without weights.

    auto_classes: unless the config names a class that can generate, the first of these that fits it builds it.
    """
    try:
        model, own_notices = offline(lambda: _build(copy.deepcopy(given.config), auto_classes))
        positions = positions_of(model)
        opened = OpenedConfig(given.source, model, positions.most, [*given.notices, *own_notices])
    except TilewaveError:
        raise
    except Exception as error:
        raise TilewaveError(f"transformers cannot build {given.source}: {first_line(error)}") from error
    model.register_forward_pre_hook(functools.partial(_before_call, opened.notices, positions), with_kwargs=True)
    if scans := scans_of(model):
        model.register_forward_pre_hook(lambda *_: repeat_scans(scans))
    return opened


class _Bounded(TorchFunctionMode):
    """Ends a constructor that makes layers without end or real weights, whichever setting asks for them."""

    count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += func in (torch.empty, torch.zeros, torch.ones)
        if self.count > MAX_TENSORS:
            raise TilewaveError(f"the config asks for more than {MAX_TENSORS:,} weight tensors")
        # `torch.Tensor(size)` ignores the meta device, but its memory is not touched before the next call.
        if any(tensor.is_cpu and tensor.nbytes > _MAX_REAL_BYTES for tensor in tensors_in(args)):
            raise TilewaveError("the model's constructor makes a large tensor off the meta device")
        return func(*args, **kwargs or {})


def _build(config: Any, auto_classes: Sequence[str]) -> tuple[Any, list[Notice]]:
    """Return the model and its notices. There is no second try off the meta device, where it could fill the memory."""
    ignore_warnings()
    transformers, quantisation = import_extra("transformers"), take_quantisation(config)
    dtype, notices = _dtype(config, quantisation), []
    for part in parts_of(config):
        if hasattr(part, "use_cache"):
            part.use_cache = False
    kind = named_class(config.architectures)
    fits = kind and isinstance(config, kind.config_class or ())
    autos = [] if fits and kind.can_generate() else [getattr(transformers, name) for name in auto_classes]
    with torch.device("meta"), _Bounded():
        if auto := next((auto for auto in autos if type(config) in auto._model_mapping), None):
            model = auto.from_config(config, dtype=dtype, trust_remote_code=False)
        elif fits:
            model = kind._from_config(config, dtype=dtype)
        else:
            model = transformers.AutoModel.from_config(config, dtype=dtype, trust_remote_code=False)
            if named := next(iter(config.architectures or ()), None):
                message = f"transformers has no {named} for this config: predicted {type(model).__name__} instead"
                notices.append(Notice("other_architecture", message, str(named)))
    if quantisation:
        notices.append(mark_layers(model, quantisation))
    return model.eval(), notices


def _dtype(config: Any, quantisation: Any) -> Any:
    """Return the dtype to build a model in: the config's own, but always bfloat16 beside 8-bit layers."""
    named = (part.dtype for part in parts_of(config) if getattr(part, "dtype", None))
    dtype = "bfloat16" if precision_of(quantisation) else next(named, "bfloat16" if quantisation else "float32")
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _before_call(
    notices: Sequence[Notice], positions: Positions, model: nn.Module, args: Any, kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Note the model's notices and check the sequence's length, before each call."""
    for notice in notices:
        note(notice)
    takes = inspect.signature(model.forward).parameters
    unused = [name for name in ("pixel_values", "input_features") if name in takes and name not in kwargs]
    if unused and "input_ids" in kwargs and not {"pixel_values", "input_features"} & kwargs.keys():
        note(Notice("left_out", f"only text was given, so the part that reads {unused[0]} does not run", unused[0]))
    ids = [kwargs.get(name) for name in ("input_ids", "decoder_input_ids")]
    tokens = max((each.shape[-1] for each in ids if isinstance(each, torch.Tensor) and each.dim()), default=0)
    for notice in positions.check(tokens):
        note(notice)
    return args, with_grid_on_host(kwargs)
