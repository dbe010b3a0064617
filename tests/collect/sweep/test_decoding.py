"""The draws of decoding cover what generating runs, in the forms that transformers gives it."""

import random

import pytest

from tilewave.collect.layers import decoding
from tilewave.collect.layers.setting import Setting
from tilewave.collect.plan.cost import touched_bytes
from tilewave.collect.sweep.decoding import draw_decoding_ops, draw_decoding_step
from tilewave.collect.sweep.jobs import Sweep
from tilewave.graph.arguments import Attention
from tilewave.graph.config import RunConfig
from tilewave.graph.files.huggingface.decoding import LanguageModel


@pytest.fixture(scope="module")
def ops():
    return draw_decoding_ops(random.Random(0), 300)


def test_attention_covers_short_and_long_caches_in_every_form(ops):
    calls = [call for op in ops if op.kind == "attention" and (call := Attention.of(op)).query.shape[2] == 1]
    forms = {(call.key.shape[2] % 2, call.attn_mask is None, call.enable_gqa) for call in calls}
    assert forms == {(odd, *form) for odd in (0, 1) for form in ((True, True), (True, False), (False, False))}
    read = [call.key.nbytes + call.value.nbytes for call in calls]
    assert min(read) < 1e6 and max(read) > 1e9 and max(map(touched_bytes, ops)) < 2.3e9


def test_the_small_operators_run(ops, check_runs):
    small = [op for op in ops if touched_bytes(op) < 2e6]
    assert {op.kind for op in small} >= {"attention", "matmul", "cat", "copy"}
    for op in small:
        check_runs(op)


def test_the_draws_are_the_operators_that_transformers_runs(monkeypatch):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        hidden_size=512, num_attention_heads=8, num_key_value_heads=2, num_hidden_layers=1
    )
    model, real = LanguageModel(config), set()
    for run, capacity in (RunConfig("bf16"), None), (RunConfig("bf16", mode="eager"), None), (RunConfig("bf16"), 31):
        start = model.prefill(model.prompt_inputs(3, 5)[0], capacity, run)
        real |= {node.op for length in (30, 31) for node in model.decode(start.state, length, run).graph.nodes}
    monkeypatch.setattr(decoding, "_cache_shape", lambda _: (3, decoding.Heads(2, 4, 64), 31))
    setting, drawn = Setting("bf16", "nchw"), set()
    for seed in range(60):
        for part in decoding.attention, decoding.cache_update:
            drawn |= set(setting.ops(lambda part=part, seed=seed: part(random.Random(seed), setting)))
    shared = {op.base_name for op in drawn & real} - {"clone"}  # Only some versions repeat the keys for each head.
    assert shared == {"cat", "index_copy", "scaled_dot_product_attention"}


def test_a_drawn_step_fits_beside_others():
    pytest.importorskip("transformers")
    item = draw_decoding_step(random.Random(0))
    memory = item.subject.trace().memory
    assert item.family == item.subject.name and item.subject.cache
    assert memory.weight_bytes + max(memory.live_bytes) < 4e9


def test_the_sweep_of_inference_has_a_small_share_of_decoding():
    def is_decoding(index):
        return random.Random(f"0/{index}").choices(list(Sweep.mix), list(Sweep.mix.values())) == ["decoding"]

    indices = list(filter(is_decoding, range(500)))
    assert 0 < len(indices) < 25
    assert Sweep(0).job(indices[0])[0].family.startswith("decoding_")
