"""How much longer a compiled prediction takes than a plain one, on one core.

    python benchmarks/speed/compiled_speed.py

The candidates are those of search_speed.py. Each form has its own predictor, and they take turns to go first. The
garbage collector runs, but what is older than a round is hidden from it: one search of the whole heap takes as long as
30 predictions, and would decide the ratio by where it falls.
"""

import gc
import itertools
from collections import Counter

from search_speed import OPTIONS, POPULATION, SHAPE, new_candidates, on_meta, seconds  # isort: skip  # It limits the threads.

import torch
import torchvision
from transformers import BertConfig, BertModel

import tilewave

WARM_UP, ROUNDS, MODULES_A_ROUND, REPEATS = 5000, 10, 20, 6


class Race:
    """Times the same calls, plain and compiled."""

    def __init__(self):
        self.spent_s, self.counts = Counter(), Counter()
        self.start_afresh()

    def start_afresh(self):
        self.predictors = {choice: tilewave.Predictor("h200") for choice in (False, True)}

    def run(self, label, models, inputs, **options):
        self.counts[label] += len(models)
        for choice in (False, True) if self.counts[label] // len(models) % 2 else (True, False):
            predict = self.predictors[choice].predict_many
            self.spent_s[label, choice] += seconds(predict, models, inputs, compile=choice, **options)

    def show(self):
        print(f"{'ms for each network':44}   plain  compiled  ratio")
        for label, count in self.counts.items():
            plain, compiled = (self.spent_s[label, choice] * 1e3 / count for choice in (False, True))
            print(f"{label:44} {plain:7.2f}  {compiled:8.2f}  {compiled / plain:5.2f}")


def hide_heap():
    gc.collect()
    gc.freeze()


def search(race):
    """Predict a search's candidates, and return how far a compiled block list is from its module at most."""
    candidates, worst = new_candidates(), 0.0
    for _ in range(WARM_UP // POPULATION):
        race.run("block lists from a cold start", list(itertools.islice(candidates, POPULATION)), SHAPE, **OPTIONS)
    for turn in range(ROUNDS):
        hide_heap()
        race.run("block lists in predict_many", list(itertools.islice(candidates, POPULATION)), SHAPE, **OPTIONS)
        label = f"a new module, {'first' if turn < ROUNDS / 2 else 'next'} {ROUNDS * MODULES_A_ROUND // 2}"
        for blocks in itertools.islice(candidates, MODULES_A_ROUND):
            race.run(label, [model := on_meta(blocks)], SHAPE, **OPTIONS)
            built, listed = race.predictors[True].predict_many([model, blocks], SHAPE, compile=True, **OPTIONS)
            worst = max(worst, abs(listed.ms / built.ms - 1))
    return worst


def published_models(race):
    with torch.device("meta"):
        resnet, vit = torchvision.models.resnet50(), torchvision.models.vit_b_16()
        bert = BertModel(
            BertConfig(hidden_size=256, num_hidden_layers=4, num_attention_heads=4, intermediate_size=1024)
        )
    for name, model, inputs, train in (
        ("ResNet-50", resnet, SHAPE, False),
        ("ViT-B/16", vit, SHAPE, False),
        ("a small BERT", bert, torch.zeros(8, 128, dtype=torch.long), False),
        ("ResNet-50's training step", resnet, SHAPE, True),
    ):
        tilewave.trace(model, inputs, precision="fp16", train=train)  # Neither form should pay for the imports.
        for _ in range(REPEATS):
            race.start_afresh()
            hide_heap()
            for label in (f"{name}, by a new predictor", f"{name}, once more"):
                race.run(label, [model], inputs, precision="fp16", train=train)


def main():
    race = Race()
    worst = search(race)
    published_models(race)
    race.show()
    print(f"compiled block lists differ from their modules by at most {worst:.1e}")


if __name__ == "__main__":
    main()
