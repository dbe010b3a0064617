import json

import pytest

pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 16}


@pytest.fixture
def model(tmp_path):
    """Each of its two tokens ends a sequence."""
    tokens = {"vocab_size": 2, "bos_token_id": 0, "eos_token_id": [0, 1]}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | tokens | {"model_type": "gpt2"}))
    return f"hf:{tmp_path}"


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_generation_is_timed_beside_its_plain_calls(cli, model, predictor, cache):
    flags = "--batch", 2, "--prompt", 9, "--new", 4, "--cache", cache, "--device", "cpu", "--gpu", predictor.gpu
    record = json.loads(cli("measure", model, *flags, "--json").out)
    plain = predictor.predict_generation(model, batch=2, prompt=9, new=4, cache=cache, mode="eager")
    assert record["total_ms"] == pytest.approx(record["first_token_ms"] + 3 * record["token_ms"])
    assert record["predicted_total_ms"] == pytest.approx(plain.total_ms, rel=1e-4)
    assert record["error"] == pytest.approx(plain.total_ms / record["total_ms"] - 1, rel=1e-3)


def test_one_token_on_a_device_without_a_model(cli, model):
    status, out, err = cli("measure", model, "--prompt", 3, "--new", 1, "--device", "cpu")
    assert status == 0 and "first token" in out and "later token" not in out and "predicted" not in out
    assert "no bundled model" in out + err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--new", 2, "--train"), "--train does not apply to a generation, which --new asks for"),
        (("--prompt", 2, "--seq-len", 8), "--seq-len does not apply"),
        (("--new", 2, "--compile"), "add --cache static"),
        (("--cache", "fixed"), "unknown cache"),
        (("--prompt", 10, "--new", 8), "16"),
    ],
)
def test_an_impossible_generation_is_refused(cli, model, flags, message):
    status, _, err = cli("measure", model, *flags, "--device", "cpu")
    assert status and message in err
