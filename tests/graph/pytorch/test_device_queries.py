"""A model that asks where it runs takes its branch for CUDA."""

import pytest
import torch
from torch import nn

from tilewave import trace


class Call(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.layer, self.device = body, nn.Linear(4, 4), torch.device("cpu")

    def forward(self, x):
        return self.body(self, x)


def names(graph):
    return [node.op.base_name for node in graph.nodes]


def under_a_default_device(x):
    with torch.device(x.device), torch.cuda.device(x.device):
        return torch.empty(1).device.type


QUESTIONS = {
    "type": lambda m, x: x.device.type == "cuda",
    "text": lambda m, x: "cuda" in str(x.device),
    "equality": lambda m, x: x.device == torch.device("cuda", torch.cuda.current_device()),
    "of a weight": lambda m, x: next(m.parameters()).device.type == "cuda",
    "stored": lambda m, x: m.device.type == "cuda" and m.device == x.device,
    "of a new tensor": lambda m, x: torch.empty(1, device=x.device).is_cuda,
    "default device": lambda m, x: under_a_default_device(x) == "cuda",
    "index": lambda m, x: x.get_device() >= 0,
    "tensor type": lambda m, x: x.type() == "torch.cuda.FloatTensor",
    "not meta": lambda m, x: not (x.is_meta or x.is_cpu),
    "available": lambda m, x: torch.cuda.is_available(),
    "a host tensor": lambda m, x: torch.empty(1).device.type == "cpu",
}


@pytest.mark.parametrize("options", [{}, {"precision": "amp-bf16", "train": True}])
@pytest.mark.parametrize("name", QUESTIONS)
def test_every_way_to_ask_gets_the_answer_of_a_gpu(name, options):
    graph = trace(Call(lambda m, x: m.layer(x.cos() if QUESTIONS[name](m, x) else x.sin())), (4, 4), **options)
    assert (names(graph)[0], graph.warnings) == ("cos", ())


def test_a_model_of_transformers_has_that_device_too():
    transformers = pytest.importorskip("transformers")
    model = Call(lambda m, x: x.cos() if m.inner.device.type == "cuda" else x.sin())
    own_class = type("Inner", (transformers.PreTrainedModel,), {})  # What the base class caches, all models inherit.
    model.inner = own_class(transformers.PretrainedConfig())
    model.inner.layer = nn.Linear(4, 4)
    assert names(trace(model, (4, 4))) == ["cos"]


@pytest.mark.parametrize("name", ["type", "stored", "available"])
def test_a_branch_that_cannot_be_traced_is_left_with_a_warning(name):
    graph = trace(Call(lambda m, x: torch.ops.absent.kernel(x) if QUESTIONS[name](m, x) else x.sin()), (4, 4))
    assert names(graph) == ["sin"] and [notice.code for notice in graph.notices] == ["assumed_branch"]
