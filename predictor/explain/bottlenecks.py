"""Sorts a prediction's layers by what limits them, and says so in words."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...features.bounds import Bound, Unit, peak_flops
from ...graph.kinds import forward_kind, traits_of
from ...models.gpu_profile import GpuProfile
from ..results.prediction import Layer
from ..results.wording import counted, duration, figure, percent
from .grouping import grouped, times_us, total_us

_MIN_SHARE = 0.05  # Of the time, for a bound to be a bottleneck.
_FAR_BELOW = 0.3  # Of a peak. Such kernels do not saturate the GPU, whichever roof is nearer.
_WORTH_A_NOTE = 0.25  # Of a bottleneck's time.
UNIT_NAMES: dict[Unit, str] = {"8bit": "8-bit", "fp16": "16-bit", "tf32": "TF32", "fp32": "FP32"}


class Bottleneck(NamedTuple):
    bound: Bound
    title: str
    us: float
    share: float
    layers: list[Layer]  # In launch order.
    text: str


def find_bottlenecks(layers: Sequence[Layer], profile: GpuProfile, eager: bool) -> list[Bottleneck]:
    found = []
    for bound, own in grouped(layers, lambda layer: layer.diagnosis.bound).items():
        if (share := total_us(own) / total_us(layers)) < _MIN_SHARE:
            continue
        title, describe = ("Launches from the host", _waits) if eager and bound == "launch" else _DESCRIBED[bound]
        text = " ".join([*describe(own, profile), *_transposes(own), _kinds(own)])
        found.append(Bottleneck(bound, title, total_us(own), share, own, text))
    return found


def headroom(bottleneck: Bottleneck) -> str:
    """Say how much easing a bottleneck could gain at most, for one that has no remedy."""
    found = [layer.diagnosis for layer in bottleneck.layers]
    if bottleneck.bound == "launch":
        saved_us, ideal = sum(own.launch_us for own in found), "Without these launches,"
    else:
        saved_us = sum(own.gpu_us * (1 - own.share_of_peak) for own in found if own.share_of_peak is not None)
        ideal = "With kernels that reached the peak,"
    gain = 1 / (1 - min(saved_us * bottleneck.share / bottleneck.us, 0.99))
    rest = f"{ideal} the network would be at most {gain:.2f}x as fast." if gain >= 1.01 else "Only less work would."
    return f"No option, batch size or nearby width is predicted to ease this. {rest}"


def layer_detail(layer: Layer) -> str:
    """Give the figure that best shows why a layer has its bound."""
    found = layer.diagnosis
    if found.bound == "launch":
        return f"{percent(found.launch_us / layer.us)} launch"
    if found.bound == "occupancy":
        return f"{counted(found.tiles, 'tile')}, {percent(found.busy)} busy" if found.tiles else "few blocks"
    return "guessed" if layer.basis == "guessed" else f"{percent(s)} of peak" if (s := found.share_of_peak) else ""


def _subject(layers: Sequence[Layer], verb: str, singular: str) -> str:
    return f"{counted(len(layers), 'operator')} {verb if len(layers) > 1 else singular}"


def _gpu_us(layers: Sequence[Layer]) -> float:
    return sum(layer.diagnosis.gpu_us for layer in layers)


def _compute(layers: Sequence[Layer], profile: GpuProfile) -> list[str]:
    (unit, own), *_ = grouped(layers, lambda layer: layer.diagnosis.unit).items()
    rate = sum(layer.diagnosis.flops for layer in own) / _gpu_us(own)
    start = f"{_subject(layers, 'are', 'is')} limited by arithmetic."
    which = "They run" if len(layers) > 1 else "It runs"
    speed = f"{which if len(own) == len(layers) else 'The costliest run'} at {figure(rate / 1e6)} TFLOP/s"
    if unit is None:
        return [start, f"{speed} in 64 bits, whose peak is not known."]
    peak = peak_flops(profile.peaks, unit)
    reached = f"{percent(rate / peak)} of" if rate <= peak else "which reaches"
    sentences = [start, f"{speed}, {reached} the {UNIT_NAMES[unit]} peak of {figure(peak / 1e6)}."]
    if unit == "fp32" and profile.peaks.tf32_flops > 1.5 * peak:
        sentences.append("FP32 leaves the tensor cores unused.")
    return sentences + _far_below(rate / peak)


def _memory(layers: Sequence[Layer], profile: GpuProfile) -> list[str]:
    moved, peak = sum(layer.diagnosis.moved_bytes for layer in layers), profile.peaks.memory_bytes
    size = f"{figure(moved / 1e9)} GB" if moved >= 1e9 else f"{figure(moved / 1e6)} MB"
    start = f"{_subject(layers, 'do', 'does')} little arithmetic for {'their' if len(layers) > 1 else 'its'} {size}"
    known = [layer for layer in layers if layer.basis != "guessed"]
    if not known:
        return [f"{start} of reads and writes. That time is a guess from the traffic."]
    rate = sum(layer.diagnosis.moved_bytes for layer in known) / _gpu_us(known)
    reached = f"{percent(rate / peak)} of" if rate <= peak else "which the L2 cache lifts above"
    speed = f"{figure(rate / 1e3)} GB/s, {reached} the memory's peak of {figure(peak / 1e3)}"
    return [f"{start} of reads and writes.", f"The data moves at {speed}.", *_far_below(rate / peak)]


def _far_below(share: float) -> list[str]:
    return ["That is so low that the kernels are the limit, not the GPU."] * (share < _FAR_BELOW)


def _occupancy(layers: Sequence[Layer], profile: GpuProfile) -> list[str]:
    sms = profile.gpu.sm_count
    busy = sum(layer.diagnosis.busy * layer.us for layer in layers) / total_us(layers)
    tail_us = total_us([layer for layer in layers if (layer.diagnosis.tiles or 0) > sms])
    tail = "a last wave of tiles that is mostly empty"
    share = tail_us / total_us(layers)
    cause = tail if share > 1 - _WORTH_A_NOTE else "too few blocks" + f", or {tail}" * (share >= _WORTH_A_NOTE)
    use = f"On average about {max(round(busy * sms), 1)} of the {sms} SMs have work."
    return [f"{_subject(layers, 'have', 'has')} {cause}.", use]


def _launches(layers: Sequence[Layer], _: GpuProfile) -> list[str]:
    each, floor = total_us(layers) / len(layers), sum(layer.diagnosis.launch_us for layer in layers)
    average = " on average" * (len(layers) > 1)
    return [
        f"{_subject(layers, 'take', 'takes')} {duration(each)}{average}, and {percent(floor / total_us(layers))} of"
        " that is the cost of starting kernels, whatever their size."
    ]


def _waits(layers: Sequence[Layer], _: GpuProfile) -> list[str]:
    idle = 1 - _gpu_us(layers) / total_us(layers)
    return [
        f"{_subject(layers, 'take', 'takes')} longer to issue and launch than to compute.",
        f"The GPU is idle for {percent(idle)} of that time, so faster kernels would gain little.",
    ]


def _transposes(layers: Sequence[Layer]) -> list[str]:
    own = [layer for layer in layers if (kernel := layer.diagnosis.kernel) and "to_n" in kernel.route]
    if total_us(own) < _WORTH_A_NOTE * total_us(layers):
        return []
    return [f"cuDNN is expected to change the memory order around {counted(len(own), 'convolution kernel')}."]


def _kinds(layers: Sequence[Layer]) -> str:
    times = times_us(layers, lambda layer: traits_of(forward_kind(layer.op.kind)).plural)
    largest = [(name, us / total_us(layers)) for name, us in times.items()][:3]
    if len(times) == 1:
        return f"Kind: {largest[0][0]}."
    return f"By kind: {', '.join(f'{name} {share:.0%}' for name, share in largest if share >= _MIN_SHARE)}."


_DESCRIBED: dict[Bound, tuple[str, Callable[[Sequence[Layer], GpuProfile], list[str]]]] = {
    "launch": ("Launches", _launches),
    "compute": ("Arithmetic", _compute),
    "memory": ("Memory traffic", _memory),
    "occupancy": ("Idle SMs", _occupancy),
}
