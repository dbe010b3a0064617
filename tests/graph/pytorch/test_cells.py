"""LSTM and GRU cells trace as CUDA runs them: two matmuls, and one kernel for the gates."""

import pytest
import torch
from torch import nn

from tilewave import TilewaveError, trace

cells = pytest.mark.parametrize(("cell", "name"), [(nn.LSTMCell, "lstm"), (nn.GRUCell, "gru")])


def names(graph):
    return [node.op.base_name for node in graph.nodes]


@cells
@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("amp-fp16", "float16")])
def test_a_cell_is_two_matmuls_and_one_kernel(cell, name, precision, dtype):
    graph = trace(cell(8, 16), (4, 8), precision=precision)
    assert [own for own in names(graph) if own != "_to_copy"] == ["zeros", "mm", "mm", f"_thnn_fused_{name}_cell"]
    state = graph.nodes[-1].op.outputs[0]
    assert (state.shape, state.dtype, state.is_contiguous) == ((4, 16), dtype, True)


@cells
@pytest.mark.parametrize("bias", [True, False])
def test_its_gradient_is_one_kernel_and_the_sums_for_the_biases(cell, name, bias):
    backward = [node.op for node in trace(cell(8, 16, bias), (4, 8), train=True).nodes if node.op.backward]
    start = next(at for at, op in enumerate(backward) if op.base_name.startswith(f"_thnn_fused_{name}_cell_backward"))
    after = [op.base_name for op in backward[start + 1 :] if op.base_name in ("sum", "mm")]
    assert after == ["sum"] * bias * (2 if name == "gru" else 1) + ["mm", "mm"]


@cells
@pytest.mark.parametrize("options", [{}, {"train": True}, {"compile": True}])
def test_the_bundled_model_predicts_a_cell(predictor, cell, name, options):
    layers = predictor.predict(cell(256, 512), (64, 256), **options).layers
    assert {layer.basis for layer in layers} == {"learned"}


def test_a_state_of_the_wrong_size_is_refused():
    with pytest.raises(TilewaveError, match="hidden0"):
        trace(nn.GRUCell(8, 16), (torch.zeros(4, 8), torch.zeros(5, 16)))
