"""The seeded network generators."""

from random import Random

import pytest
import torch

from tilewave.collect.runnable.networks import bind_network
from tilewave.graph.zoo.faithful import is_faithful
from tilewave.graph.zoo.generated.records import Built
from tilewave.graph.zoo.generated.registry import GENERATORS
from tilewave.graph.zoo.recipe import Recipe

# These compute indices, keep a state or call rare operators, so only a real run shows that they work.
DELICATE = """recommender point_cloud neural_field graph_network speech streaming neural_operator gaussian_process
    optical_flow deformable quantisation_aware""".split()


def build(name: str, seed: int) -> Built:
    with torch.device("meta"):
        return GENERATORS[name].build(Random(seed), GENERATORS[name].sizes[0])


@pytest.mark.parametrize("name", GENERATORS)
def test_runs_on_meta(name: str) -> None:
    if name == "quantisation_aware":
        pytest.skip("PyTorch has no meta kernel for fake quantisation by channel")
    model, shape, tokens = build(name, 0)
    x = torch.empty(2, *shape, dtype=torch.int64 if tokens else torch.float16, device="meta")
    with torch.no_grad():
        y = model.eval().half()(x)
    assert (y.shape[0], y.dtype) == (2, torch.float16)


@pytest.mark.parametrize("name", GENERATORS)
def test_seed_decides_the_model(name: str) -> None:
    first, again, other = (repr(build(name, seed)) for seed in (1, 1, 2))
    assert first == again
    assert first != other


@pytest.mark.parametrize("name", DELICATE)
def test_a_step_can_be_timed(name: str) -> None:
    recipe = Recipe("generated", name, 2, GENERATORS[name].sizes[0], "fp32", "nhwc", seed=1, train=True)
    graph = recipe._replace(precision="amp-bf16").trace()
    assert graph.capturable and is_faithful(graph)
    model, example = recipe.build()
    step, _ = bind_network(model, ((example,), {}), recipe.config, torch.device("cpu"))
    step()  # A state must not tie the second step to the first.
    assert all(gradient.isfinite().all() for gradient in step())
