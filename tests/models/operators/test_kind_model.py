"""An operator that is far from all measured ones counts as extrapolated, whichever feature sets it apart."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

from tilewave.collect.layers.setting import Setting, meta
from tilewave.models.loader import load_gpu
from tilewave.models.operators.predict import predict_operators


def tensor(*shape):
    return meta(torch.float16, *shape)


@pytest.fixture(scope="module")
def kinds():
    return load_gpu("h200")[0].kinds


def basis(kinds, gpu, call):
    [op] = Setting("fp16", "nchw").ops(call)
    return predict_operators(kinds, [op], gpu)[op].basis


@pytest.mark.parametrize(
    ("call", "usual", "odd"),
    [
        (lambda n: F.conv2d(tensor(1, 8, 64, 64), tensor(8, 8, 3, 3), padding=n, dilation=n), 2, 20_000),
        (lambda n: torch.cat([tensor(2, 8)] * n), 3, 20_000),
        (lambda n: F.avg_pool2d(tensor(1, 1, 1024, 1024), n), 2, 1000),
    ],
)
def test_a_small_operator_can_be_extrapolated(kinds, h200, call, usual, odd):
    assert [basis(kinds, h200, lambda n=n: call(n)) for n in (usual, odd)] == ["learned", "extrapolated"]


def test_tiny_operators_are_not_extrapolated(kinds, h200):
    assert basis(kinds, h200, lambda: tensor(1).relu()) == basis(kinds, h200, lambda: tensor(2).sum()) == "learned"


def test_a_model_from_before_a_flag_has_not_learned_it(kinds, h200):
    names = ["steps" if name == "strided_indices" else name for name in kinds["index"].features]
    older = {"index": dataclasses.replace(kinds["index"], features=names)}
    column = meta(torch.int64, 512, 9)[:, 2]
    assert basis(older, h200, lambda: F.embedding(column, tensor(999, 64))) == "extrapolated"
