"""A recipe with a cache is the step that `predict_generation` predicts, and it can be repeated."""

import json
from collections import Counter

import pytest
import torch

from tilewave import TilewaveError
from tilewave.collect.runnable.networks import bind_network
from tilewave.graph.files.huggingface.decoding import LanguageModel
from tilewave.graph.zoo.recipe import Recipe

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 1000}
GROUPED = {"num_key_value_heads": 2, "intermediate_size": 48}
STEPS = [
    ("llama", "dynamic", GROUPED),
    ("gpt2", "static", {}),
    ("mistral", "dynamic", GROUPED | {"sliding_window": 8}),
    ("mistral", "static", GROUPED | {"sliding_window": 32}),
    ("mixtral", "static", GROUPED),
]
each_step = pytest.mark.parametrize(("name", "cache", "settings"), STEPS)


def recipe_of(name, cache, settings):
    return Recipe("transformers", name, 3, 20, "bf16", "nchw", tuple((SIZES | settings).items()), cache=cache)


def test_the_json_form_is_pinned():
    text = (
        '{"version":3,"builder":"transformers","name":"gpt2","batch":3,"size":20,"precision":"bf16","layout":"nchw",'
        '"arguments":{"n_layer":2},"seed":0,"cache":"static"}'
    )
    recipe = Recipe("transformers", "gpt2", 3, 20, "bf16", "nchw", (("n_layer", 2),), cache="static")
    assert recipe.to_json() == text and Recipe.from_record(json.loads(text)) == recipe


@pytest.mark.parametrize(
    ("change", "message"),
    [({"cache": "fixed"}, "unknown cache"), ({"builder": "timm"}, "can have a cache"), ({"train": True}, "inference")],
)
def test_a_cache_in_the_wrong_place_is_refused(change, message):
    with pytest.raises(TilewaveError, match=message):
        Recipe.from_record(json.loads(recipe_of(*STEPS[0]).to_json()) | change)


@each_step
def test_it_runs_the_operators_of_a_predicted_step(name, cache, settings):
    recipe, static = recipe_of(name, cache, settings), cache == "static"
    model = LanguageModel(transformers.AutoConfig.for_model(name, **SIZES, **settings))
    start = model.prefill(model.prompt_inputs(3, 5)[0], 21 if static else None, recipe.config)
    graphs = recipe.trace(), model.decode(start.state, 20, recipe.config).graph
    ours, predicted = (Counter(node.op for node in graph.nodes) for graph in graphs)
    assert graphs[0].capturable and not predicted - ours
    assert [op.base_name for op in (ours - predicted).elements()] == ["sub"] * 2 * static


@each_step
@torch.no_grad()
def test_every_call_does_the_same(name, cache, settings):
    recipe = recipe_of(name, cache, settings)
    model, tokens = recipe.build()
    call, _ = bind_network(model, ((tokens,), {}), recipe.config, torch.device("cpu"))
    picked, ((keys, _), *_) = call()
    keys = keys.clone()
    for _ in range(15):  # It would pass the end of any of these caches.
        again, ((keys_again, _), *_) = call()
        assert torch.equal(again, picked) and torch.equal(keys_again, keys)
