import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tilewave import TilewaveError
from tilewave.graph.config import RunConfig
from tilewave.graph.files.huggingface import caches
from tilewave.graph.files.huggingface.decoding import LanguageModel
from tilewave.graph.memory import allocated
from tilewave.graph.pytorch.holders import within
from tilewave.predictor.generation.lengths import mean_over, sampled_lengths

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
SMALL = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 100}
GROUPED = SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
T5 = {"d_model": 64, "d_ff": 128, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0, "vocab_size": 100}
KINDS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 12},
    "mixtral": GROUPED | {"num_local_experts": 4},
    "t5": T5,
    "mamba": SMALL,
    "bloom": SMALL | {"num_attention_heads": 4},
    "rwkv": SMALL,
    "minimax": GROUPED | {"num_local_experts": 4, "block_size": 8},
    "recurrent_gemma": GROUPED | {"num_hidden_layers": 3, "lru_width": 64, "attention_window_size": 13},
    "switch_transformers": T5 | {"num_decoder_layers": 1, "num_experts": 2},
    "t5gemma": dict.fromkeys(("encoder", "decoder"), GROUPED | {"sliding_window": 4}) | {"vocab_size": 100},
}
WIDE = {"hidden_size": 1024, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128, "dtype": "bfloat16"}


def config_of(kind, **changes):
    return transformers.AutoConfig.for_model(kind, **KINDS[kind] | changes)


def module_of(kind):
    config = config_of(kind)
    auto = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return auto.from_config(config).eval()


@given(st.integers(1, 50), st.integers(0, 50), st.sets(st.integers(2, 100), max_size=2))
def test_the_mean_over_a_few_lengths_is_that_over_all(first, more, windows):
    lengths = sampled_lengths(first, first + more, windows, True)
    values = np.sqrt(lengths)
    assert (lengths[0], lengths[-1]) == (first, first + more) and len(lengths) <= 3 + 2 * len(windows)
    assert mean_over(lengths, values) == pytest.approx(
        np.interp(range(first, first + more + 1), lengths, values).mean()
    )


@pytest.mark.parametrize(
    ("kind", "cache"),
    [*((kind, "dynamic") for kind in KINDS), *((kind, "static") for kind in ("llama", "mistral", "bloom"))],
)
def test_the_cache_is_as_large_as_that_of_a_real_generate(predictor, kind, cache):
    model, options = module_of(kind), {"max_new_tokens": 9, "min_new_tokens": 9, "return_dict_in_generate": True}
    found = predictor.predict_generation(model, batch=4, prompt=8, new=9, cache=cache)
    real = model.generate(torch.full((4, 8), 5), **options, cache_implementation=cache)
    real_cache = [value for name, value in real.items() if name != "sequences"]
    held = [item for item in within(real_cache) if isinstance(item, torch.Tensor) and item.dim()]
    assert found.cache_mib * 2**20 == sum(tensor.nbytes for tensor in held) > 0
    weight_bytes = sum(allocated(each.nbytes) for each in (*model.parameters(), *model.buffers()))
    assert found.weights_mib * 2**20 == pytest.approx(weight_bytes, rel=0.04)


@pytest.mark.parametrize("capacity", [None, 30])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_resized_cache_decodes_as_a_filled_one(kind, capacity):
    model, config = LanguageModel(config_of(kind)), RunConfig(mode="eager")
    short, long = (model.prefill(model.prompt_inputs(2, length)[0], capacity, config).state for length in (5, 20))
    resized = caches.at_length(short.cache, 20)
    shapes = [[t.shape for t in caches.tensors_of(cache) if t.dim()] for cache in (resized, long.cache)]
    assert shapes[0] == shapes[1]
    assert resized.get_mask_sizes(1, 0) == long.cache.get_mask_sizes(1, 0)


def test_a_model_that_reads_the_length_of_a_static_cache_gets_it(predictor):
    config = transformers.OPTConfig(**SMALL, num_attention_heads=4, ffn_dim=128)
    found = predictor.predict_generation(config, batch=2, prompt=8, new=5, cache="static")
    assert [layer.op.inputs[0].shape for layer in found.last_step.layers if layer.op.base_name == "cumsum"] == [(2, 12)]
    assert "unknown_values" not in [notice.code for notice in found.notices]


@pytest.mark.parametrize("window", [None, 1500])
def test_the_total_is_the_sum_of_the_steps(predictor, window):
    config = config_of("mistral", **WIDE, sliding_window=window, num_hidden_layers=1)
    whole = predictor.predict_generation(config, batch=32, prompt=1000, new=2001)
    steps = [predictor.predict_generation(config, batch=32, prompt=at, new=2).token_ms for at in range(1200, 3000, 400)]
    assert whole.token_ms == pytest.approx(np.mean(steps), rel=0.05)
    assert whole.total_ms == pytest.approx(whole.first_token_ms + 2000 * whole.token_ms)
    assert whole.tokens_per_s == pytest.approx(32 * 2001 / whole.total_ms * 1e3)
    assert whole.total_low_ms < whole.total_ms < whole.total_high_ms
    assert whole.tokens_per_s_low < whole.tokens_per_s < whole.tokens_per_s_high


@pytest.mark.parametrize("prompt", [1000, 1024, 2048, 3000])
def test_one_more_token_in_the_cache_hardly_changes_a_step(predictor, prompt):
    config = config_of("llama", **WIDE, num_hidden_layers=1)
    steps = (
        predictor.predict_generation(config, batch=32, prompt=at, new=2, mode="eager") for at in (prompt - 1, prompt)
    )
    even, odd = steps
    assert even.token_ms == pytest.approx(odd.token_ms, rel=0.05)
    ops = [next(layer.op for layer in step.last_step.layers if layer.op.kind == "attention") for step in (even, odd)]
    even_us, odd_us = (predictor.operator_times(ops)[op].us for op in ops)  # In a step, the host hides them.
    assert even_us == pytest.approx(odd_us, rel=0.1)


def test_a_long_generation_takes_no_more_traces_than_a_short_one(predictor, monkeypatch):
    lengths, decode = [], LanguageModel.decode
    monkeypatch.setattr(LanguageModel, "decode", lambda *given: lengths.append(given[2]) or decode(*given))
    for new in (4, 4000):
        predictor.predict_generation(config_of("llama"), prompt=10, new=new)
    assert lengths == [10, 11, 12, 10, 2009, 4008]


def test_the_peak_holds_the_cache_once_and_the_largest_batch_fits(predictor):
    config, sizes = config_of("llama", **WIDE, num_hidden_layers=12), {"prompt": 8, "new": 2000, "mode": "eager"}
    found = predictor.predict_generation(config, batch=16, **sizes)
    assert found.cache_mib < found.peak_mib - found.weights_mib < 1.1 * found.cache_mib
    fullest = predictor.predict_generation(config, batch=found.max_batch, **sizes)
    assert 0.97 < fullest.peak_mib * 2**20 / predictor.profile.memory_bytes <= 1


@pytest.mark.parametrize("precision", ["int8", "amp-bf16"])
def test_copies_of_the_weights_do_not_skew_the_largest_batch(predictor, precision):
    config = config_of("llama", **WIDE, num_hidden_layers=1, vocab_size=32000)
    one, many = (predictor.predict_generation(config, batch=size, new=2, precision=precision) for size in (1, 4096))
    assert one.max_batch == pytest.approx(many.max_batch, rel=0.05)


def test_one_new_token_is_the_prompts_step_alone(predictor):
    found = predictor.predict_generation(config_of("llama"), batch=4, prompt=16, new=1)
    assert found.total_ms == found.first_token_ms == found.prefill.ms
    assert found.cache_mib * 2**20 == 2 * 2 * (4 * 2 * 16 * 16) * 4
    assert found.prefill.layers[-1].op.inputs[0].shape == (4, 100)  # Only the last token has logits.


def test_compiling_speeds_up_the_decoding_steps_alone(predictor):
    plain, compiled = (
        predictor.predict_generation(config_of("llama"), cache="static", compile=c) for c in (None, True)
    )
    assert compiled.token_ms < plain.token_ms and compiled.first_token_ms == plain.first_token_ms
    growing = predictor.predict_generation(config_of("llama"), compile=True)
    assert "compiled_growing" in [notice.code for notice in growing.notices]


def test_an_encoder_runs_for_the_first_token_alone(predictor):
    found = predictor.predict_generation(config_of("t5"), prompt=40, new=5)
    assert any(".encoder." in layer.module for layer in found.prefill.layers)
    assert not any(".encoder." in layer.module for layer in found.last_step.layers)
    assert not any(layer.module.endswith("EncDecAttention.k") for layer in found.last_step.layers)


def test_experts_decode_as_in_generate_and_the_model_is_left_alone(predictor):
    model = module_of("mixtral")
    before = model.config.to_dict(), model.config._experts_implementation
    found = predictor.predict_generation(model, precision="bf16")
    assert any(layer.op.kind == "grouped_matmul" for layer in found.prefill.layers)
    switches = hasattr(model, "_optimize_model_for_decode")  # Newer versions choose in each call, by the GPU.
    assert any(layer.op.kind == "grouped_matmul" for layer in found.last_step.layers) != switches
    assert any(notice.subject == "experts" for notice in found.notices) != switches
    assert (model.config.to_dict(), model.config._experts_implementation) == before
    of_config = predictor.predict_generation(config_of("mixtral"), precision="bf16")
    assert dataclasses.replace(found, notices=()) == dataclasses.replace(of_config, notices=())


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("resnet50", {}, "generating needs hf:NAME"),
        (torch.nn.Linear(2, 2), {}, "got a Linear"),
        (transformers.BertConfig(**SMALL, num_attention_heads=2), {}, "is no decoder"),
        (transformers.ViTConfig(**SMALL, num_attention_heads=2), {}, "does not generate"),
        (transformers.GPT2Config(n_layer=1), {"prompt": 1000, "new": 26}, "1025 tokens is longer than the 1024"),
        (transformers.BartConfig(encoder_layers=1, decoder_layers=1), {"prompt": 1025}, "longer than the 1024"),
        (config_of("minimax"), {"cache": "static"}, "needs the dynamic cache.* of its own kind"),
        (transformers.FalconConfig(num_hidden_layers=1, alibi=True), {"cache": "static"}, "needs the dynamic cache"),
        ("hf:./unread", {"new": 0}, "new must be a whole number"),
        ("hf:./unread", {"batch": [1, 2]}, "batch must be a whole number"),
        ("hf:./unread", {"cache": "paged"}, "unknown cache"),
    ],
)
def test_what_cannot_generate_is_refused(predictor, model, options, message):
    with pytest.raises(TilewaveError, match=message):
        predictor.predict_generation(model, **options)
