"""A real generation runs to its end, whatever the model's own settings."""

import pytest
import torch

from tilewave.collect.gpu.timers import Timer
from tilewave.collect.timing.generation import GenerationBench
from tilewave.graph.config import RunConfig
from tilewave.graph.files.huggingface.decoding import LanguageModel

transformers = pytest.importorskip("transformers")
TOKENS = {"vocab_size": 2, "bos_token_id": 0, "eos_token_id": [0, 1]}


def bench_of(model):
    return GenerationBench(LanguageModel(model), 2, 5, "dynamic", RunConfig(), Timer(torch.device("cpu")))


def test_a_module_generates_greedily_to_the_end_and_is_not_changed(monkeypatch):
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=8, n_head=2, n_layer=1, **TOKENS))
    model.generation_config.num_beams, shapes, embed = 3, [], torch.nn.functional.embedding
    monkeypatch.setattr("torch.nn.functional.embedding", lambda ids, *a: shapes.append(ids.shape) or embed(ids, *a))
    assert bench_of(model).time(3).new == 3
    assert shapes[::2] == [(2, 5), (2, 1), (2, 1)]  # The others are positions.
    assert model.generation_config.num_beams == 3


def test_an_encoder_decoder_generates_and_a_deadline_stops_it():
    bench = bench_of(transformers.T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, vocab_size=2))
    assert [bench.time(4).new, bench.time(4, max_s=1e-9).new] == [4, 1]
