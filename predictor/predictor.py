"""The public predictor, which traces models and hands them to the engine."""

import functools
import itertools
import numbers
import os
from collections.abc import Iterable, Iterator, Sequence, Sized
from dataclasses import replace
from typing import Any

from ..errors import TilewaveError
from ..features.kernels import Kernel
from ..graph.block_list import is_block_list
from ..graph.config import RunConfig
from ..graph.notice import Notice
from ..graph.op import Op
from ..models.gpu_profile import GpuProfile
from ..models.loader import load_gpu
from ..models.operators.predict import OperatorTime
from .engine.chains import Chain, ChainTracer, TraceCache
from .engine.engine import Engine
from .generation.job import GenerationJob
from .generation.result import Generation
from .host import calibration_of
from .results.prediction import Prediction

_WINDOW = 500  # Candidates whose traces are held at once.


class Predictor:
    """Predicts latency on one GPU: a bundled one by name, or one that you calibrated or trained by its folder.

    The name of another card, such as "a100", or a spec file gives a rough estimate from the spec sheet.

    `host` decides plain calls: "typical", or a file from `tilewave calibrate --host`. Left out, it is this machine's
    calibration if it has one.

    Threads can share it, and it can be handed to worker processes.
    """

    def __init__(self, gpu: str | os.PathLike[str] = "h200", *, host: str | os.PathLike[str] | None = None) -> None:
        model, profile = load_gpu(gpu)
        self.gpu, self._source = profile.key, profile.location
        self._engine, self._traces = Engine(model, profile, calibration_of(host)), TraceCache()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the weights and the caches. Another process loads the weights itself."""
        own = {name: value for name, value in vars(self).items() if name not in ("_engine", "_traces")}
        return own | {"_calibration": self._engine.calibration}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        Predictor.__init__(self, self._source, host="typical")
        self._engine.calibration = vars(self).pop("_calibration", None)

    def __repr__(self) -> str:
        return f"Predictor({self.gpu!r})"

    @property
    def profile(self) -> GpuProfile:
        """The GPU's sizes and peaks, and where they came from."""
        return self._engine.profile

    @property
    def notices(self) -> tuple[Notice, ...]:
        """The notices that every answer of this predictor carries, such as that its GPU was not measured."""
        return self.profile.notices

    @property
    def host_is_calibrated(self) -> bool:
        """Whether plain calls are predicted for a calibrated host, rather than the typical one."""
        return self._engine.calibration is not None

    def operator_times(self, ops: Iterable[Op]) -> dict[Op, OperatorTime]:
        """Predict each operator as if it ran alone."""
        return {op: row.time for op, row in self._engine.rows(ops).items()}

    def expected_kernel(self, op: Op) -> Kernel | None:
        """Return the kernel that the library is expected to launch for an operator, if that is known."""
        return self._engine.expected_kernel(op, self.operator_times([op])[op])

    def predict(
        self,
        model: Any,
        inputs: Any = None,
        *,
        precision: str | None = None,
        layout: str | None = None,
        mode: str = "graph",
        train: bool = False,
        strict: bool = False,
        fold_bn: bool = False,
        optimizer: str | None = None,
        cudnn_benchmark: bool = False,
        compile: bool | None = None,
    ) -> Prediction:
        """Return the time and peak memory of one call of `model` in eval mode, or of one training step.

        model: an `nn.Module` on any device, the path of an .onnx or .pt2 file, a transformers config or "hf:PATH",
            a `Graph`, or a list of `functools.partial` blocks to run in sequence.
        inputs: a tensor, a tuple of arguments, a dict of keyword arguments, or a shape such as (32, 3, 224, 224).
            A file needs only the sizes that it leaves open, as in {"batch": 8}.
        precision: fp32, tf32, strict-fp32, fp16, bf16, amp-fp16, amp-bf16, fp8 or int8. Left out, it is as the model
            and PyTorch's switches of TF32 stand.
        layout: nchw or nhwc. Left out, it is as the model stands.
        mode: graph for the GPU's time, as under a CUDA graph, or eager for a plain call.
        train: predict forward in train mode, the mean of the first output as the loss, and backward.
        strict: raise rather than guess at an operator that has no model.
        fold_bn: predict the network with each batch norm folded into the convolution before it.
        optimizer: sgd (with momentum) or adamw, to add its step to a training step.
        cudnn_benchmark: predict the convolutions as they run with `torch.backends.cudnn.benchmark = True`.
        compile: predict the model as `torch.compile` runs it, in Inductor's default mode at fixed shapes. Left out,
            that holds for the modules that are wrapped in `torch.compile`. With False it holds for none.
        """
        config = RunConfig(precision, layout, fold_bn, cudnn_benchmark, mode, train, optimizer, compile)
        return self.predict_with(config, model, inputs, strict)

    def predict_with(self, config: RunConfig, model: Any, inputs: Any = None, strict: bool = False) -> Prediction:
        """Do what `predict` does, with its options in one record."""
        config = self.profile.configure(config)
        [prediction] = self._engine.predict([ChainTracer(self._traces, config).trace(model, inputs)], config.mode)
        return _refuse_guesses(prediction) if strict else prediction

    def predict_many(
        self,
        candidates: Iterable[Any],
        inputs: Any = None,
        *,
        precision: str | None = None,
        layout: str | None = None,
        mode: str = "graph",
        train: bool = False,
        strict: bool = False,
        fold_bn: bool = False,
        optimizer: str | None = None,
        cudnn_benchmark: bool = False,
        compile: bool | None = None,
    ) -> Sequence[Prediction]:
        """Predict each candidate as `predict` does, in batches. `inputs` may be a list with a shape for each."""
        config = RunConfig(precision, layout, fold_bn, cudnn_benchmark, mode, train, optimizer, compile)
        return self.predict_many_with(config, candidates, inputs, strict)

    def predict_many_with(
        self, config: RunConfig, candidates: Iterable[Any], inputs: Any = None, strict: bool = False
    ) -> Sequence[Prediction]:
        """Do what `predict_many` does, with its options in one record."""
        config = self.profile.configure(config)
        if not isinstance(candidates, Iterable) or isinstance(candidates, str) or hasattr(candidates, "forward"):
            raise TilewaveError(f"predict_many takes a list of models, not a {type(candidates).__name__}")
        if is_block_list(candidates):
            raise TilewaveError("predict_many takes a list of models, but this is one list of blocks. Use predict")
        pairs = _with_inputs(candidates, inputs)
        lazy = not isinstance(candidates, list | tuple)  # A generator may change what its blocks read.
        predictions: list[Prediction] = []
        while chains := self._trace_window(pairs, len(predictions), config, lazy):
            found = enumerate(self._engine.predict(chains, config.mode), len(predictions))
            predictions += [_refuse_guesses(p, f"candidate {index}: ") if strict else p for index, p in found]
        return predictions

    def predict_generation(
        self,
        model: Any,
        *,
        batch: int = GenerationJob.batch,
        prompt: int = GenerationJob.prompt,
        new: int = GenerationJob.new,
        cache: str = GenerationJob.cache,
        precision: str | None = None,
        mode: str = "graph",
        strict: bool = False,
        compile: bool | None = None,
    ) -> Generation:
        """Return the time and memory of transformers' greedy `generate`.

        model: a transformers model or config, "hf:PATH", or "hf:NAME" for a model on the hub.
        batch, prompt, new: the number of prompts, the tokens of each, and the tokens to generate for each.
        cache: dynamic for the cache that grows, or static for the one of fixed size.
        compile: predict the decoding steps as `torch.compile` runs them. As in `generate`, the prompt's step is not.

        The other options are those of `predict`.
        """
        config, job = RunConfig(precision, mode=mode, compile=compile), GenerationJob(batch, prompt, new, cache)
        return self.predict_generation_with(config, model, job, strict)

    def predict_generation_with(
        self, config: RunConfig, model: Any, job: GenerationJob, strict: bool = False
    ) -> Generation:
        """Do what `predict_generation` does, with its options in two records. `model` may be a `LanguageModel`."""
        from ..graph.files.huggingface.decoding import LanguageModel
        from .generation.estimate import estimate

        config = self.profile.configure(config)
        model = model if isinstance(model, LanguageModel) else LanguageModel(model)
        predict = functools.partial(self.predict, mode=config.mode, strict=strict)
        return estimate(model, job, config, predict, self.profile.memory_bytes)

    def _trace_window(self, pairs: Iterator[tuple[Any, Any]], done: int, config: RunConfig, lazy: bool) -> list[Chain]:
        chains: list[Chain] = []
        tracer = ChainTracer(self._traces, config)
        for model, inputs in itertools.islice(pairs, _WINDOW):
            try:
                chains.append((ChainTracer(self._traces, config) if lazy else tracer).trace(model, inputs))
            except TilewaveError as error:
                raise TilewaveError(f"candidate {done + len(chains)}: {error}") from error
        return chains


def plain_call(predictor: Predictor, model: Any, inputs: Any, config: RunConfig) -> Prediction | None:
    """Predict the model outside a CUDA graph, or return None if it then takes a path that cannot be traced."""
    _ = predictor._engine.host  # A damaged calibration must still raise.
    try:
        return predictor.predict_with(replace(config, mode="eager"), model, inputs)
    except TilewaveError:
        return None


def _with_inputs(candidates: Iterable[Any], inputs: Any) -> Iterator[tuple[Any, Any]]:
    if not (isinstance(inputs, list) and inputs and all(map(_is_sizes, inputs))):
        yield from zip(candidates, itertools.repeat(inputs))
        return
    mismatch = TilewaveError(f"inputs lists {len(inputs)} shapes, which must be one for each candidate")
    if isinstance(candidates, Sized) and len(candidates) != len(inputs):
        raise mismatch
    for pair in itertools.zip_longest(candidates, inputs, fillvalue=mismatch):
        if pair[0] is mismatch or pair[1] is mismatch:
            raise mismatch
        yield pair


def _is_sizes(value: Any) -> bool:
    return isinstance(value, tuple | list) and all(
        type(size) is int or isinstance(size, numbers.Real) for size in value
    )


def _refuse_guesses(prediction: Prediction, prefix: str = "") -> Prediction:
    if guessed := sorted(notice.subject for notice in prediction.notices if notice.code == "guessed"):
        raise TilewaveError(f"{prefix}no model for {', '.join(guessed)}, and strict mode forbids a guess")
    return prediction
