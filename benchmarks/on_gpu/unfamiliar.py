"""Times twenty networks from as many fields, in inference and in training, and scores their predictions.

python benchmarks/on_gpu/unfamiliar.py measure times.json    # on a GPU, in about a minute
python benchmarks/on_gpu/unfamiliar.py score times.json --gpu h200
"""

import argparse
import json
from pathlib import Path

import gpu_timing
import pandas as pd
from unfamiliar_networks import NETWORKS

import tilewave
from tilewave.graph.config import RunConfig


def cases(fields):
    """Return each case by its field and its mode."""
    found = {}
    for field in fields:
        build, inputs, layout, inference, training = NETWORKS[field]
        found[field, "inference"] = build, inputs, RunConfig(inference, layout)
        found[field, "training"] = build, inputs, RunConfig(training, layout, train=True)
    return found


def measure(fields, device, workers):
    chosen = cases(fields)
    times_ms = gpu_timing.measure_ms(list(chosen.values()), device, workers)
    rows = [{"field": field, "mode": mode, "ms": ms} for (field, mode), ms in zip(chosen, times_ms, strict=True)]
    return {"device": gpu_timing.device_name(device), "cases": rows}


def score(record, gpu):
    predictor, table, known = tilewave.Predictor(gpu), pd.DataFrame(record["cases"]), cases(NETWORKS)
    chosen = (known[key] for key in zip(table["field"], table["mode"], strict=True))
    found = [predictor.predict_with(config, build(), inputs) for build, inputs, config in chosen]
    table["error"] = [p.ms for p in found] / table["ms"] - 1
    table["inside"] = table["ms"].between([p.low_ms for p in found], [p.high_ms for p in found])
    print(f"measured on {record['device']}, predicted for {gpu}")
    print(table.pivot_table("error", "field", "mode").to_string(float_format="{:+.1%}".format), end="\n\n")
    summary = {"mean": ("error", "mean"), "median": ("error", "median"), "inside their interval": ("inside", "mean")}
    by_mode = table.assign(error=table["error"].abs()).groupby("mode").agg(**summary)
    print(by_mode.to_string(float_format="{:.1%}".format))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["measure", "score"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--gpu", default="h200", help="for `score`")
    parser.add_argument("--fields", nargs="+", choices=list(NETWORKS), default=list(NETWORKS), help="for `measure`")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--workers", type=int, default=10)
    args = parser.parse_args()
    if args.step == "measure":
        args.file.write_text(json.dumps(measure(args.fields, args.device, args.workers), indent=1))
    else:
        score(json.loads(args.file.read_text()), args.gpu)
