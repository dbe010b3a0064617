"""Asking the cuDNN that came with PyTorch. It needs no GPU."""

import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilewave import TilewaveError
from tilewave.collect.gpu.device import library_versions
from tilewave.collect.surveys.cudnn_heuristic import Heuristic
from tilewave.collect.surveys.heuristic import survey_heuristic
from tilewave.datasets import store
from tilewave.datasets.schema import Run
from tilewave.graph.operators.engines import EngineChoice
from tilewave.graph.operators.gradients import gradient_op
from tilewave.graph.tensor import TensorSpec
from tilewave.graph.zoo.survey import batch_of, conv_op

needs_cudnn = pytest.mark.skipif((torch.backends.cudnn.version() or 0) < 90800, reason="PyTorch has no recent cuDNN")


def conv(shape=(32, 256, 28, 28), c_out=128, dtype="float16", taps=(3, 3), transposed=False):
    x, ones = TensorSpec.dense(shape, dtype), (1,) * len(taps)
    return conv_op(x, c_out, taps, ones, tuple(side // 2 for side in taps), ones, 1, transposed)


def gradient(op, wanted):
    return gradient_op(op, op.outputs[0], [wanted], [op.inputs[wanted]])


@pytest.fixture(scope="module")
def heuristic(h200):
    return Heuristic(h200)


@given(st.builds(EngineChoice, st.integers(0, 999), st.dictionaries(st.integers(0, 99), st.integers(-1, 999))))
def test_a_choice_is_read_back_from_its_tag(choice):
    assert EngineChoice.of_tag(str(choice)) == choice


@pytest.mark.parametrize("tag", ["", "eng", "57", "eng57_k2", "eng57_k2=4 "])
def test_other_text_is_no_tag(tag):
    with pytest.raises(ValueError, match="names no engine"):
        EngineChoice.of_tag(tag)


@needs_cudnn
def test_the_answer_depends_on_the_shape_and_on_the_architecture(heuristic, h200):
    ops = batch_of("conv_filter_grad/0")[:100]
    ampere = Heuristic(dataclasses.replace(h200, capability="8.0"))
    here, there = ([str(one.choice(op)) for op in ops] for one in (heuristic, ampere))
    assert len(set(here)) > 20 and here != there and here.count("None") < 5


@needs_cudnn
def test_a_transposed_convolution_is_asked_as_the_gradient_that_it_is(heuristic):
    plain, transposed = conv(), conv((32, 128, 28, 28), 256, transposed=True)
    assert heuristic.choice(transposed) == heuristic.choice(gradient(plain, 0)) != heuristic.choice(plain)
    assert heuristic.choice(gradient(transposed, 0)) == heuristic.choice(plain)
    assert heuristic.choice(gradient(transposed, 1)) == heuristic.choice(gradient(plain, 1))


@needs_cudnn
def test_a_1d_convolution_is_asked_as_one_row(heuristic):
    line, row = conv((8, 64, 4000), taps=(5,)), conv((8, 64, 1, 4000), taps=(1, 5))
    assert heuristic.choice(gradient(line, 1)) == heuristic.choice(gradient(row, 1)) is not None


@needs_cudnn
def test_without_tf32_the_engines_for_tensor_cores_are_passed_over(heuristic):
    strict = gradient(conv(dtype="float32"), 0)
    assert heuristic.choice(strict).engine != heuristic.choice(strict._replace(tf32=True)).engine


@needs_cudnn
def test_a_survey_stores_the_answers_and_resumes(heuristic, h200, tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    like = Run("timed", "2026-01-01", h200, library_versions(with_cuda=True))
    ends = [survey_heuristic(tmp_path, like, seconds=300, workers=1, on_progress=interrupt) for _ in range(2)]
    dataset = store.load(tmp_path)
    rows = dataset.heuristic.to_pylist()
    assert [row["seed"] for row in rows] == ["conv_data_grad/0", "conv_filter_grad/0"]
    assert all(end.interrupted for end in ends) and sum(end.ops for end in ends) > 2000
    assert (dataset.gpu, dataset.summary()["heuristic_answers"]) == (h200, sum(end.ops for end in ends))
    assert rows[1]["choices"][rows[1]["picks"][0]] == str(heuristic.choice(batch_of("conv_filter_grad/0")[0]))


@needs_cudnn
@pytest.mark.parametrize(
    ("software", "message"),
    [
        ({"cudnn": "9.1.0", "torch": "2.5.1"}, r"measured with cuDNN 9\.1\.0, but .* that measured it: 2\.5\.1"),
        ({}, "names no version of cuDNN"),
    ],
)
def test_another_cudnn_than_the_measured_one_is_refused(h200, tmp_path, software, message):
    with pytest.raises(TilewaveError, match=message):
        survey_heuristic(tmp_path / "out", Run("timed", "2026-01-01", h200, software), seconds=1)
    assert not (tmp_path / "out").exists()


def test_a_pytorch_without_cudnn_is_refused(h200, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: None)
    with pytest.raises(TilewaveError, match="built for CUDA"):
        survey_heuristic(tmp_path, Run("timed", "2026-01-01", h200, {}), seconds=1)
