"""Recipes, the catalog and named networks."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewave import TilewaveError
from tilewave.graph.config import LAYOUTS, PRECISIONS
from tilewave.graph.zoo import catalog
from tilewave.graph.zoo.generated.registry import GENERATORS
from tilewave.graph.zoo.named import by_name
from tilewave.graph.zoo.recipe import BUILDERS, Recipe

# Parameters and operators for seeds 0 and 1. Stored timings belong to these networks: add a generator, never edit one.
FINGERPRINTS = {
    "inverted_residual": ((6218280, 191), (5324448, 188)),
    "pruned_resnet": ((17138153, 174), (8152355, 174)),
    "widely_pruned_resnet": ((18502875, 174), (3874533, 174)),
    "cell": ((2628928, 248), (3734416, 248)),
    "vit_space": ((25126168, 135), (19937272, 145)),
    "random_cnn": ((13967242, 159), (13805981, 223)),
    "random_dag": ((694204, 126), (1734216, 130)),
    "random_transformer": ((3204808, 149), (3420104, 96)),
    "unet": ((4705226, 49), (5895041, 67)),
    "fpn_segmenter": ((9012353, 149), (1043285, 168)),
    "detector": ((3714834, 130), (2284968, 193)),
    "super_resolution": ((128547, 292), (1517571, 79)),
    "gan": ((25667715, 147), (1408899, 23)),
    "diffusion_unet": ((11400000, 188), (21286400, 244)),
    "vae_decoder": ((11854080, 59), (22040576, 66)),
    "audio_conv": ((643497, 128), (476863, 32)),
    "conformer": ((24594817, 239), (12691457, 216)),
    "video": ((19607320, 87), (1931188, 127)),
    "recurrent": ((1234629, 4), (689408, 7)),
    "mlp": ((39860974, 28), (25719300, 28)),
    "text_encoder": ((35930057, 77), (22637570, 36)),
    "text_decoder": ((140281600, 169), (27821952, 55)),
    "recommender": ((4832601, 55), (3574161, 32)),
    "point_cloud": ((340008, 52), (496296, 66)),
    "neural_field": ((10496964, 192), (2627204, 105)),
    "graph_network": ((122399, 114), (334343, 24)),
    "volume_unet": ((1413484, 100), (85510, 56)),
    "restoration": ((8051753, 333), (599985, 231)),
    "forecaster": ((351904, 49), (112064, 49)),
    "board_game": ((1587124, 276), (1516076, 263)),
    "actor_critic": ((696288, 44), (697683, 44)),
    "speech": ((583104, 136), (1112815, 26)),
    "streaming": ((4887796, 122), (1783060, 142)),
    "neural_operator": ((3560081, 76), (6324993, 76)),
    "gaussian_process": ((1888886, 50), (3856, 51)),
    "optical_flow": ((135314, 415), (143185, 96)),
    "deformable": ((2758411, 171), (1311669, 171)),
    "quantisation_aware": ((8947094, 200), (3713420, 201)),
}
RESERVED = """densenet inception shufflenet mnasnet swin deeplab ghostnet rexnet res2net poolformer mobilevit mixer_ dla
    pvt xception csp pit_ vovnet selecsls gernet distilbert electra""".split()
VIT = Recipe("timm", "vit_tiny_patch16_224", 2, 64, "fp16", "nhwc", (("img_size", 64),))

recipes = st.builds(
    Recipe,
    *(st.sampled_from(BUILDERS), st.text(max_size=8), st.integers(1, 256), st.integers(1, 4096)),
    *(st.sampled_from(list(PRECISIONS)), st.sampled_from(LAYOUTS)),
    st.dictionaries(st.text(max_size=8), st.integers() | st.text(max_size=8)).map(lambda found: tuple(found.items())),
    *(st.integers(0, 10**9), st.just(False), st.none(), st.none()),
)


def fingerprint(recipe):
    return sum(weight.numel() for weight in recipe.build()[0].parameters()), len(recipe.trace().nodes)


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(recipes)
def test_recipe_round_trip(recipe):
    assert Recipe.from_record(json.loads(recipe.to_json())) == recipe


def test_recipe_json_form_is_pinned():
    assert VIT.to_json() == (
        '{"version":1,"builder":"timm","name":"vit_tiny_patch16_224","batch":2,"size":64,"precision":"fp16",'
        '"layout":"nhwc","arguments":{"img_size":64},"seed":0}'
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 4}, "needs a newer tilewave"),
        ({"builder": "tim"}, "Did you mean 'timm'"),
        ({"precision": "fp7"}, "unknown precision"),
        ({"batch": 0}, "above zero"),
        ({"size": "64"}, "above zero"),
        ({"name": 18}, "name must be a string"),
        ({"seed": None}, "seed a whole number"),
        ({"arguments": {"img_size": [64, 64]}}, "not a network recipe"),
        ({"colour": "red"}, "colour"),
    ],
)
def test_damaged_recipe_is_refused(change, message):
    with pytest.raises(TilewaveError, match=message):
        Recipe.from_record(json.loads(VIT.to_json()) | change)


@pytest.mark.parametrize("name", GENERATORS)
def test_generator_builds_what_it_always_built(name):
    recipe = Recipe("generated", name, 2, GENERATORS[name].sizes[0], "fp32", "nchw")
    assert tuple(fingerprint(recipe._replace(seed=seed)) for seed in (0, 1)) == FINGERPRINTS[name]


@pytest.mark.parametrize(
    ("recipe", "parameters", "first_input"),
    [
        (Recipe("torchvision", "resnet18", 2, 64, "fp16", "nhwc"), 11_689_512, (2, 3, 64, 64)),
        (VIT, 5_682_856, (2, 3, 64, 64)),
        (Recipe("transformers", "bert", 2, 16, "fp16", "nchw", (("num_hidden_layers", 1),)), 31_515_648, (2, 16)),
    ],
)
def test_published_recipe_builds(recipe, parameters, first_input):
    assert fingerprint(recipe)[0] == parameters
    assert recipe.build()[1].shape == first_input


def test_catalog_holds_no_reserved_family():
    families = catalog.families()
    names = {entry.name for entries in families.values() for entry in entries}
    assert {"resnet50", "convnext_tiny", "bert", "llama"} <= names
    assert [name for name in (*names, *families) if any(reserved in name for reserved in RESERVED)] == []


@pytest.mark.parametrize(
    ("name", "kind", "shape"),
    [
        ("resnet18", "ResNet", (3, 224, 224)),
        ("torchvision/r3d_18", "VideoResNet", (3, 16, 112, 112)),
        ("lraspp_mobilenet_v3_large", "LRASPP", (3, 520, 520)),
        ("raft_small", "RAFT", (3, 224, 224)),
        ("timm/vit_tiny_patch16_384", "VisionTransformer", (3, 384, 384)),
    ],
)
def test_by_name_gives_a_network_and_its_shape(name, kind, shape):
    model, found = by_name(name)
    assert (type(model).__name__, found) == (kind, shape)


@pytest.mark.parametrize(
    ("name", "nearest"), [("resnt50", "resnet50"), ("ConvNeXt_Tiny", "convnext_tiny"), ("tim/resnet50", "timm")]
)
def test_wrong_name_suggests_the_nearest(name, nearest):
    with pytest.raises(TilewaveError, match=f"Did you mean '{nearest}'"):
        by_name(name)
