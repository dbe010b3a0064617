from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tilewave.features.host import host_feature_names
from tilewave.models.fit.host_fit import PlainCall, adapt_host, fit_host
from tilewave.models.network.host import HostModel

HOST = HostModel({"conv": 30.0, "elementwise": 6.0, "modules": 2.0}, gap_us=1.0, fixed_us=10.0, spread=1.5)


@given(st.lists(st.tuples(st.floats(0, 100), st.floats(0, 100)), min_size=1, max_size=20))
def test_an_operator_starts_once_it_is_issued_and_the_gpu_is_free(pairs):
    issued = finished = 0
    expected = []
    for issue_us, gpu_us in pairs:
        issued += issue_us
        finished = max(finished, issued) + gpu_us + HOST.gap_us
        expected.append(finished + HOST.fixed_us)
    assert HOST.finish_us(*np.array(pairs).T) == pytest.approx(expected)


def test_a_kind_that_a_host_lacks_costs_what_an_unknown_operator_does():
    host, names = replace(HOST, costs_us={"conv": 30.0, "copy": 0.0, "unknown": 9.0}), host_feature_names()
    found = dict(zip(names, host.issue_us(np.eye(len(names))), strict=True))
    assert [found[name] for name in ("conv", "copy", "fft", "fused", "conv_bias")] == [30, 0, 9, 0, 0]


def test_the_costs_of_a_typical_host_are_found_from_totals_on_unequal_hosts():
    rng, networks = np.random.default_rng(0), []
    for index in range(300):
        features = np.zeros((rng.integers(3, 60), len(host_feature_names())))
        is_conv = rng.random(len(features)) < rng.random()
        columns = [host_feature_names().index(name) for name in HOST.costs_us]
        features[:, columns] = np.c_[is_conv, ~is_conv, rng.integers(0, rng.integers(1, 6), len(features))]
        gpu_us, slowness = rng.exponential(rng.choice((3, 20, 100)), len(features)), (1.4, 1 / 1.4)[index % 2]
        eager_us = HOST.finish_us(HOST.issue_us(features) * slowness, gpu_us)[-1]
        networks.append(PlainCall(features, gpu_us, eager_us, f"run {index % 2}"))
    found = fit_host(networks, {"conv": 36, "elementwise": 5})
    assert {name: found.costs_us[name] for name in HOST.costs_us} == pytest.approx(HOST.costs_us, rel=0.05)
    assert (found.gap_us, found.fixed_us, found.spread) == pytest.approx((1, 10, 1.4), rel=0.1)


def calls_on(host, count=16):
    """Small networks, as a calibration times them."""
    rng, columns = np.random.default_rng(0), [host_feature_names().index(name) for name in HOST.costs_us]
    for _ in range(count):
        features = np.zeros((rng.integers(30, 200), len(host_feature_names())))
        is_conv = rng.random(len(features)) < rng.random()
        features[:, columns] = np.c_[is_conv, ~is_conv, rng.integers(0, 4, len(features))]
        gpu_us = rng.exponential(2, len(features))
        yield PlainCall(features, gpu_us, host.finish_us(host.issue_us(features), gpu_us)[-1])


@pytest.mark.parametrize("slowness", [0.4, 1, 3])
def test_a_calibration_finds_a_scaled_host_and_scales_what_it_did_not_see(slowness):
    typical = replace(HOST, costs_us=HOST.costs_us | {"attention": 40.0})
    own = replace(typical, costs_us={name: us * slowness for name, us in typical.costs_us.items()})
    found = adapt_host(typical, list(calls_on(own)))
    assert {name: us for name, us in found.costs_us.items() if us > 1e-6} == pytest.approx(own.costs_us, rel=0.02)
    assert 1 < found.spread < typical.spread


def test_a_calibration_follows_a_host_of_other_proportions():
    networks = list(calls_on(replace(HOST, costs_us=HOST.costs_us | {"conv": 60.0}), 32))
    found = adapt_host(HOST, networks[:16])
    assert found.costs_us["conv"] / found.costs_us["elementwise"] > 7
    assert np.mean([abs(net.predicted_us(found) / net.eager_us - 1) for net in networks[16:]]) < 0.05


def test_one_disturbed_measurement_does_not_spoil_a_calibration():
    first, *others = calls_on(HOST)
    found = adapt_host(HOST, [first._replace(eager_us=5 * first.eager_us), *others])
    assert [net.predicted_us(found) for net in others] == pytest.approx([net.eager_us for net in others], rel=0.05)
