"""Times transformers' own greedy `generate`, on a model with random weights."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...errors import import_extra
from ...graph.config import RunConfig
from ...graph.files.huggingface.decoding import LanguageModel
from ..gpu.timers import Timer
from ..runnable.networks import bind_network


class GenerationTiming(NamedTuple):
    first_token_ms: float
    total_ms: float
    new: int  # The tokens that each sequence got.
    peak_mib: float | None  # None on a CPU.

    @property
    def token_ms(self) -> float | None:
        return (self.total_ms - self.first_token_ms) / (self.new - 1) if self.new > 1 else None


class _Stopwatch:
    """Counts the steps, and notes when the first has ended. It is a logits processor that changes nothing."""

    def __init__(self, timer: Timer) -> None:
        self.timer, self.steps, self.first_s = timer, 0, 0.0
        timer.wait()
        self.start_s = time.perf_counter()

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.first_s = self.first_s or self.elapsed_s()
        self.steps += 1
        return scores

    def elapsed_s(self) -> float:
        self.timer.wait()
        return time.perf_counter() - self.start_s


class _Generate(nn.Module):
    """Calls `generate` with no token that could end a sequence, and none of the model's own settings."""

    def __init__(self, model: Any, options: Callable[[], dict[str, Any]]) -> None:
        super().__init__()
        self.model, self.options = model, options
        model.generation_config = import_extra("transformers").GenerationConfig(decoder_start_token_id=0)

    def forward(self, **inputs: Tensor) -> Any:
        return import_extra("transformers").GenerationMixin.generate(self.model, **inputs, **self.options())


class GenerationBench:
    """Holds a model and a batch of prompts on a device. Only the steps over a static cache can be compiled."""

    def __init__(
        self, model: LanguageModel, batch: int, prompt: int, cache: str, config: RunConfig, timer: Timer
    ) -> None:
        transformers = import_extra("transformers")
        self._timer = timer
        self._options: dict[str, Any] = {"use_cache": True, "disable_compile": not config.compile}
        self._options |= {"cache_implementation": cache} if cache == "static" else {}
        if config.compile:
            compiling = self._options["compile_config"] = transformers.CompileConfig(mode="default")
            compiling._compile_all_devices = True
        runnable, inputs = model.runnable(), model.prompt_inputs(batch, prompt)[0]
        vocabulary = runnable.config.get_text_config().vocab_size
        inputs = {name: _with_tokens(name, tensor, vocabulary) for name, tensor in inputs.items()}
        self._call, self._resident_bytes = bind_network(
            _Generate(runnable, self._options.copy), ((), inputs), replace(config, compile=False), timer.device
        )

    def time(self, new: int, max_s: float | None = None) -> GenerationTiming:
        """Generate once. The first time compiles, and builds cuDNN's plan for every length of the cache.

        With `max_s`, it may stop before `new` tokens.
        """
        watch, total_s = _Stopwatch(self._timer), []
        self._options |= {"max_new_tokens": new, "max_time": max_s, "logits_processor": [watch]}

        def generate() -> None:
            self._call()
            total_s.append(watch.elapsed_s())

        memory = self._timer.peak_bytes(generate)
        peak_mib = (self._resident_bytes + memory[0]) / 2**20 if memory else None
        return GenerationTiming(1e3 * watch.first_s, 1e3 * total_s[0], watch.steps, peak_mib)


def _with_tokens(name: str, tensor: Tensor, vocabulary: int) -> Tensor:
    """Fill a prompt with random tokens, and a decoder's with its start token. Other inputs are drawn on the device."""
    if name == "input_ids":
        return torch.randint(vocabulary, tensor.shape, generator=torch.Generator().manual_seed(0))
    return torch.zeros(tensor.shape, dtype=tensor.dtype) if name == "decoder_input_ids" else tensor
