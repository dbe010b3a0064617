"""Builds torchvision, timm and transformers networks by name, without weights."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import torch
from torch import nn

from ...errors import TilewaveError, import_extra, unknown_choice
from ..pytorch.weightless import weightless

# Input shapes for tasks whose default weights name no square crop.
_TORCHVISION_SHAPES = {"video": (3, 16, 112, 112), "segmentation": (3, 520, 520), "detection": (3, 800, 800)}


def torchvision_model(name: str) -> nn.Module:
    from torchvision import models

    package = models.get_model_builder(name).__module__
    options: dict[str, Any] = {"weights_backbone": None} if "segmentation" in package or "detection" in package else {}
    if name in ("inception_v3", "googlenet"):
        options = {"aux_logits": False, "init_weights": False}
    model: nn.Module = weightless(lambda: models.get_model(name, **options))
    return model


def timm_model(name: str, arguments: Mapping[str, Any]) -> nn.Module:
    timm = import_extra("timm")
    model: nn.Module = weightless(lambda: timm.create_model(name, **arguments))
    return model


def transformers_model(name: str, arguments: Mapping[str, Any], auto_class: str = "AutoModel") -> nn.Module:
    transformers = import_extra("transformers")
    settings = dict(arguments)
    attention = settings.pop("attention", None)
    config = transformers.AutoConfig.for_model(name, use_cache=False, **settings)
    auto = getattr(transformers, auto_class)
    model: nn.Module = weightless(lambda: auto.from_config(config, attn_implementation=attention, dtype=torch.float32))
    return model


def by_name(name: str) -> tuple[nn.Module, tuple[int, ...]]:
    """Return a network and its own input shape without the batch. `timm/` or `torchvision/` may lead the name."""
    library, name = located(name)
    model = timm_model(name, {}) if library == "timm" else torchvision_model(name)
    return model, own_shape(library, name, model)


def located(name: str) -> tuple[str, str]:
    """Return the library that has a network, and its name there. One of timm's may end in the tag of its weights."""
    from torchvision import models

    library, _, name = name.rpartition("/")
    if library not in ("", "timm", "torchvision"):
        raise unknown_choice("model library", library, ("timm", "torchvision"))
    choices = list(models.list_models()) if library != "timm" else []
    if name in choices:
        return "torchvision", name
    if library == "timm" or (not library and find_spec("timm")):
        timm = import_extra("timm")
        if name in (timm_names := timm.list_models()) or name in timm.list_pretrained():
            return "timm", name
        choices += timm_names
    hint = "" if library or find_spec("timm") else " For timm's models, run: pip install timm"
    raise TilewaveError(f"{unknown_choice('model', name, choices)}{hint}")


def own_shape(library: str, name: str, model: nn.Module) -> tuple[int, ...]:
    """Return the input shape that a network was made for, without the batch."""
    if library == "timm":
        config: Any = model.pretrained_cfg
        return tuple(config.get("input_size", (3, 224, 224)))
    side = getattr(model, "image_size", None)  # Its default weights may be for another size than its builder.
    return (3, side, side) if side else _torchvision_shape(name)


def _torchvision_shape(name: str) -> tuple[int, ...]:
    from torchvision import models

    task = models.get_model_builder(name).__module__.split(".")[2]
    crop = getattr(models.get_model_weights(name).DEFAULT.transforms, "keywords", {}).get("crop_size")
    if task == "video" and crop:
        return (3, 16, *crop)
    return _TORCHVISION_SHAPES.get(task) or (3, crop or 224, crop or 224)
