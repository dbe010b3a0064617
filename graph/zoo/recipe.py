"""Describes a measured network so that it can be rebuilt, and a better tracer can trace it again."""

import functools
import json
import random
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...errors import TilewaveError, check_choice, first_line
from ..config import LAYOUTS, PRECISIONS, RunConfig
from ..files.huggingface.decoding import LanguageModel
from ..graph import Graph
from ..pytorch.convert import meta_tensor
from ..pytorch.trace import trace_call
from ..pytorch.weightless import weightless
from ..tensor import TensorSpec
from . import named
from .generated.registry import GENERATORS

RECIPE_VERSION = 3  # 2 adds training steps, and 3 decoding steps. What a builder makes of a recipe must never change.
BUILDERS = ("torchvision", "timm", "transformers", "generated")


class Recipe(NamedTuple):
    """Says how to build a network and its input, and how to run it. Datasets store it as JSON."""

    builder: str
    name: str
    batch: int
    size: int  # Pixels a side, tokens or samples.
    precision: str
    layout: str
    arguments: tuple[tuple[str, Any], ...] = ()
    seed: int = 0
    train: bool = False
    optimizer: str | None = None
    cache: str | None = None  # With "dynamic" or "static", it is one decoding step over a cache of `size` tokens.

    @property
    def config(self) -> RunConfig:
        return RunConfig(self.precision, self.layout, train=self.train, optimizer=self.optimizer)

    def to_json(self) -> str:
        record = {"version": RECIPE_VERSION, **self._asdict(), "arguments": dict(self.arguments)}
        if not self.cache:  # The text keys datasets, so a recipe is written in the first version that can hold it.
            record["version"] = 2 if self.train else 1
            del record["cache"]
        if not self.train:
            del record["train"], record["optimizer"]
        return json.dumps(record, separators=(",", ":"))

    @classmethod
    def from_record(cls, record: Any) -> "Recipe":
        try:
            fields = dict(record)
            if fields.pop("version") > RECIPE_VERSION:
                raise TilewaveError("this network's recipe needs a newer tilewave")
            fields["arguments"] = tuple(fields.get("arguments", {}).items())
            recipe = cls(**fields)
            hash(recipe)  # Recipes key caches, so an argument cannot be a list or an object.
            if not isinstance(recipe.name, str) or type(recipe.seed) is not int:
                raise ValueError("name must be a string, and seed a whole number")
            if not all(type(number) is int and number > 0 for number in (recipe.batch, recipe.size)):
                raise ValueError("batch and size must be whole numbers above zero")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise TilewaveError(f"not a network recipe: {first_line(error)}") from error
        check_choice("builder", recipe.builder, BUILDERS)
        check_choice("precision", recipe.precision, PRECISIONS)
        check_choice("layout", recipe.layout, LAYOUTS)
        if recipe.cache is not None:
            check_choice("cache", recipe.cache, ("dynamic", "static"))
            if recipe.builder != "transformers" or recipe.train:
                raise TilewaveError("only the inference of a transformers model can have a cache")
        _ = recipe.config  # Making it checks the training options.
        return recipe

    def build(self) -> tuple[nn.Module, Tensor]:
        """Return the network and its input, both without values. The network is shared: do not change it."""
        if self.cache:
            decoder = LanguageModel(named.transformers_model(self.name, dict(self.arguments), "AutoModelForCausalLM"))
            step = decoder.repeatable_step(self.batch, self.size, static=self.cache == "static")
            return step, meta_tensor(TensorSpec.dense((self.batch, 1), "int64"))
        sized = self.size if self.builder == "generated" else 0
        model, shape, tokens = _build(self.builder, self.name, self.arguments, self.seed, sized)
        shape = tuple(size or self.size for size in shape)
        return model, meta_tensor(TensorSpec.dense((self.batch, *shape), "int64" if tokens else "float32"))

    def trace(self) -> Graph:
        return trace_call(*self.build(), self.config).after_passes()


@functools.lru_cache(maxsize=2)
def _build(
    builder: str, name: str, arguments: tuple[tuple[str, Any], ...], seed: int, size: int
) -> tuple[nn.Module, tuple[int, ...], bool]:
    """Return the network, its input's shape with 0 for the recipe's size, and whether the input is token ids."""
    if builder == "generated":
        check_choice("generator", name, GENERATORS)
        return weightless(lambda: GENERATORS[name].build(random.Random(seed), size))
    if builder == "transformers":
        return named.transformers_model(name, dict(arguments)), (0,), True
    if builder == "timm":
        return named.timm_model(name, dict(arguments)), (3, 0, 0), False
    model = named.torchvision_model(name)
    return model, (3, 8, 0, 0) if ".video." in type(model).__module__ else (3, 0, 0), False
