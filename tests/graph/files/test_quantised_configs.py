import pytest

import tilewave

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 2}
LAYERS = 14  # The linear layers of the two blocks, without the head.


def llama(quantisation=None):
    stored = {"quantization_config": quantisation} if quantisation else {}
    return transformers.LlamaConfig(
        **SIZES, **stored, vocab_size=256, architectures=["LlamaForCausalLM"], dtype="float16"
    )


def compressed(kind, weight_bits=8, activations=True, **more):
    group = {"weights": {"type": kind, "num_bits": weight_bits}}
    group["input_activations"] = {"type": kind, "num_bits": 8} if activations else None
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **more}


def torchao(name):
    return {"quant_method": "torchao", "quant_type": {"default": {"_type": name}}}


def count(layers, name):
    return sum(layer.op.base_name == name for layer in layers)


@pytest.mark.parametrize(
    ("quantisation", "fp8", "int8"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, LAYERS, 0),
        ({"quant_method": "fbgemm_fp8", "modules_to_not_convert": ["model.layers.0", "down_proj"]}, 6, 0),
        (compressed("float", ignore=["re:.*mlp\\.up_proj$"]), LAYERS - 2, 0),
        (compressed("int"), 0, LAYERS),
        (torchao("Int8DynamicActivationInt8WeightConfig"), 0, LAYERS),
    ],
)
def test_a_matching_format_is_used_with_a_warning(quantisation, fp8, int8, predictor):
    predictor.predict(llama(), (2, 16))  # Its submodules must not be reused.
    p = predictor.predict(llama(quantisation), (2, 16))
    assert (count(p.layers, "_scaled_mm"), count(p.layers, "_int_mm")) == (fp8, int8)
    assert p.layers[-1].op.base_name == "mm" and p.layers[-1].op.outputs[0].dtype == "bfloat16"
    assert f"is taken to mean {'fp8' if fp8 else 'int8'}" in p.warnings[0]


@pytest.mark.parametrize(
    "quantisation",
    [
        compressed("int", weight_bits=4),
        compressed("float", activations=False),
        torchao("Int8WeightOnlyConfig"),
        {"quant_method": "bitsandbytes", "load_in_8bit": True},
        {"quant_method": ["fp8"], "config_groups": 3},
    ],
)
def test_another_format_is_predicted_unquantised(quantisation):
    graph = tilewave.trace(llama(quantisation), (2, 16))
    assert graph.nodes == tilewave.trace(llama(), (2, 16)).nodes and "is not modelled" in graph.warnings[0]


def test_a_named_precision_or_training_wins_over_the_stored_one():
    stored = llama({"quant_method": "fp8"})
    assert count(tilewave.trace(stored, (2, 16), precision="bf16").nodes, "_scaled_mm") == 0
    assert count(tilewave.trace(stored, (2, 16), train=True).nodes, "_scaled_mm") == 0
    assert count(tilewave.trace(stored, (2, 16), precision="int8").nodes, "_int_mm") == LAYERS + 1


def test_a_generation_has_8_bit_weights_and_a_bfloat16_cache(predictor):
    plain, named, stored = (
        predictor.predict_generation(config, prompt=16, new=2, precision=precision)
        for config, precision in ((llama(), "bf16"), (llama(), "fp8"), (llama({"quant_method": "fp8"}), None))
    )
    assert named.weights_mib < stored.weights_mib < plain.weights_mib
    assert named.cache_mib == stored.cache_mib == plain.cache_mib
