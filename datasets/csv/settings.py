"""Reads the ways in which people spell a precision or a layout."""

import re

from ...errors import TilewaveError, unknown_choice
from ...graph.config import LAYOUTS, PRECISIONS

_PRECISIONS = {name: name for name, own in PRECISIONS.items() if not own.linear}
_PRECISIONS |= {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
_PRECISIONS |= {"f32": "fp32", "single": "fp32", "f16": "fp16"}
_PRECISIONS |= {"amp": "amp-fp16", "amp-float16": "amp-fp16", "amp-bfloat16": "amp-bf16"}
_LAYOUTS = {name: name for name in LAYOUTS} | {"channels-first": "nchw", "channels-last": "nhwc"}
_LAYOUTS |= {"contiguous": "nchw", "contiguous-format": "nchw"}


def precision_of(text: str) -> str:
    if not text:
        raise TilewaveError("the precision is missing, though other rows have one. Fill it in, or give --precision")
    return _choice("precision", text, _PRECISIONS)


def layout_of(text: str) -> str:
    return _choice("layout", text, _LAYOUTS)


def _choice(what: str, text: str, spellings: dict[str, str]) -> str:
    if (name := re.sub(r"[\s_-]+", "-", text.strip().casefold().removeprefix("torch."))) not in spellings:
        raise unknown_choice(what, text[:60], dict.fromkeys(spellings.values()))
    return spellings[name]
