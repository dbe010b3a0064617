"""Declares the form of a model's manifest for `check_form`. What an earlier format lacks may be left out."""

from typing import Any

from ...datasets.io.forms import ANYTHING, NUMBER, TEXT, Maybe, Rule, between, whole
from ...datasets.schema import GPU_FORM
from ...features.scaling import Rates
from ..adapted.evidence import PRECISIONS

MANIFEST = "manifest.json"
OPTIONAL_FILES = "workspace", "searched", "tree"  # Of a kind.
_COST_US = between(0, 1e9)
_SIZE = whole(0, 2**31)
_FILE = Rule(lambda name: type(name) is str and "-" in name and "\0" not in name, "a file's name")
_FLAG = Rule(lambda value: value in (False, True), "true or false")
_INTERVALS = {"weights": (between(0, 100),) * 4}
_FACTS = {
    **dict.fromkeys(("networks", "compiled_networks", "training_steps"), Maybe(_SIZE)),
    **dict.fromkeys(("held_out_error", "held_out_step_error", "operator_error"), Maybe(between(0))),
    "held_out_compiled_error": Maybe(between(0)),
}
_KERNEL = TEXT, _SIZE, _SIZE, _SIZE, _FLAG, _SIZE, _SIZE, _SIZE, TEXT
_CONTEXT = {"features": [TEXT], "parameters": {"layers": whole(0, 1000)}, "nets": [_FILE]}

_RATES = dict.fromkeys(Rates._fields, between(1e-9))
_TIMED_RANGES = dict.fromkeys(PRECISIONS, Maybe((between(1e-9),) * 2))
_ADAPTATION = {
    "source": GPU_FORM,
    "source_rates": _RATES,
    "rates": _RATES,
    "lacks": [TEXT],
    "warning": Maybe(TEXT),
    "corrections": {str: {"shift": between(-30, 30), "features": [TEXT], "booster": Maybe(_FILE)}},
    "evidence": Maybe({"source": TEXT, "timed_us": {str: _TIMED_RANGES}}),
}
_VALIDATION = {
    "gpu": GPU_FORM,
    "software": {str: TEXT},
    "intervals": _INTERVALS,
    "step_intervals": Maybe(_INTERVALS),
    "compiled_intervals": Maybe(_INTERVALS),
    "facts": _FACTS,
}

CARD_FORM = {"base": TEXT, "gpu": _VALIDATION, "adaptation": _ADAPTATION}
MANIFEST_FORM = {
    "gpus": {str: _VALIDATION},
    "host": Maybe({"costs_us": {str: _COST_US}, "gap_us": _COST_US, "fixed_us": _COST_US, "spread": between(1, 1e9)}),
    "context": Maybe(_CONTEXT),
    "step_context": Maybe(_CONTEXT),
    "adaptation": Maybe(_ADAPTATION),
    "kinds": {str: {"nets": [_FILE], "booster": _FILE, **dict.fromkeys(OPTIONAL_FILES, Maybe(_FILE))}},
}
# What predicting does not read, but replacing some kinds does.
TRAINING_FORM = {
    "training": {"runs": Maybe({str: [TEXT]}), "refitted": Maybe({str: ANYTHING})},
    "gpus": {str: {"facts": {"operators": Maybe(_SIZE)}}},
}


def kind_form(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the form of one kind's entry, which is checked only on first use, since it lists many kernels."""
    kernels = entry.get("kernels")
    fields = len(kernels[0]) if isinstance(kernels, list) and kernels and isinstance(kernels[0], list) else 1
    return {
        "features": [TEXT],
        "kernel_features": [TEXT],
        "kernels": [_KERNEL[: max(fields, 1)]],
        "covered": {str: [NUMBER]},
        "parameters": {str: ANYTHING},
        "chooser": Maybe({"features": [TEXT], "limits": {str: NUMBER}}),
        "heuristic": Maybe({"features": [TEXT], "answers": [TEXT]}),
        "blend": Maybe({"trees": between(0, 1), "own_choice": between(0, 100), "surveyed_choice": between(0, 100)}),
    }
