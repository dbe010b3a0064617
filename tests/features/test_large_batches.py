import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tilewave.collect.layers.setting import Setting
from tilewave.collect.layers.weighted import ConvLayer
from tilewave.features.large_batches import with_smaller_batches
from tilewave.features.table import feature_table


def convolutions(batch, groups=96, train=False):
    layer = ConvLayer(batch, 96, 96, (56, 56), (7, 7), (1, 1), (3, 3), (1, 1), groups, bias=True)
    return [op for op in layer.ops(Setting("fp16", "nhwc", train)) if op.kind.startswith("conv")]


@given(batch=st.integers(113, 4096))
def test_the_features_are_those_of_a_real_smaller_batch(h200, batch):
    columns, (copies,) = with_smaller_batches(feature_table(convolutions(batch), h200), h200)
    expected = feature_table(convolutions(112), h200)
    assert copies == pytest.approx(batch / 112)
    assert {name for name in expected if columns[name] != expected[name]} <= {"m_align"}


def test_small_and_dense_convolutions_and_gradients_stay_whole(h200):
    gradients = [op for op in convolutions(1024, train=True) if op.is_gradient]
    assert len(gradients) == 2
    for op in (*convolutions(64), *convolutions(1024, groups=1), *gradients):
        columns = feature_table([op], h200)
        assert with_smaller_batches(columns, h200) == (columns, 1)


def test_a_large_batch_of_a_depthwise_layer_takes_time_in_proportion(predictor):
    layer = nn.Conv2d(96, 96, 7, padding=3, groups=96)
    small, large = (
        predictor.predict(layer, (batch, 96, 56, 56), precision="fp16", layout="nhwc") for batch in (64, 1024)
    )
    assert large.ms / small.ms == pytest.approx(16, rel=0.15)
