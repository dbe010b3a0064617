"""Times generations of five architectures, and compares them with `predict_generation`. It needs a GPU.

    python benchmarks/on_gpu/generation.py measure generation.jsonl
    python benchmarks/on_gpu/generation.py score generation.jsonl

`measure` times a real `generate` and its last step in a CUDA graph, a compiled step of each model's first layers with
a static cache, and the networks of `tilewave calibrate --host`. It takes about 70 s with 16 cores, and 60 GB of the
GPU's memory. Each job has a process of its own: all prepare side by side, and then they time in turn.
`score` needs no GPU.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

NEW = 32
LAYERS_COMPILED = 2
ROUNDS = 2
TURN_S = 20  # A job that takes longer to time has hung.


class Case(NamedTuple):
    kind: str
    batch: int
    prompt: int
    sizes: dict

    def model(self, layers=None):
        import transformers

        from tilewave.graph.files.huggingface.decoding import LanguageModel

        depths = ("num_layers", "num_decoder_layers") if self.kind == "t5" else ("num_hidden_layers",)
        sizes = self.sizes | dict.fromkeys(depths if layers else (), layers)
        return LanguageModel(transformers.AutoConfig.for_model(self.kind, dtype="bfloat16", **sizes))

    def step(self, model, static):
        """Return the last step of a generation, and its arguments."""
        import torch

        tokens = model.prompt_inputs(self.batch, self.prompt)[1] + NEW - 2
        ids = torch.empty(self.batch, 1, dtype=torch.int64, device="meta")
        return model.repeatable_step(self.batch, tokens, static, self.prompt), ((ids,), {})


def decoder(width, layers, heads, shared, inner, vocabulary, **more):
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    return sizes | {"num_key_value_heads": shared, "intermediate_size": inner, "vocab_size": vocabulary} | more


# The sizes of Llama 3.2 3B, Gemma 3 1B, Granite 3.0 1B-A400M, Flan-T5 base and GPT-2 large.
_T5 = {"d_model": 768, "d_ff": 2048, "num_layers": 12, "num_heads": 12, "feed_forward_proj": "gated-gelu"}
CASES = {
    "grouped-query": Case("llama", 16, 1000, decoder(3072, 28, 24, 8, 8192, 128256, tie_word_embeddings=True)),
    "sliding window": Case("gemma3_text", 8, 1500, decoder(1152, 26, 4, 1, 6912, 262144, sliding_window=512)),
    "experts": Case(
        "granitemoe", 4, 400, decoder(1024, 24, 16, 8, 512, 49155, num_local_experts=32, num_experts_per_tok=8)
    ),
    "encoder-decoder": Case("t5", 16, 500, _T5),
    "gpt2": Case("gpt2", 8, 700, {"hidden_size": 1280, "num_hidden_layers": 36, "num_attention_heads": 20}),
}


def case_of(name, layers, small):
    """Return a case and its model. A small one rehearses on a CPU."""
    case = CASES[name]
    if small:
        case, layers = case._replace(batch=2, prompt=8, sizes=case.sizes | {"vocab_size": 1000}), 1
    elif layers and "sliding_window" in case.sizes:  # No CUDA graph can hold the step of a static window that is full.
        case = case._replace(prompt=case.sizes["sliding_window"] - 2 * NEW)
    return case, case.model(layers)


# A job prepares until its first `yield`. The second gives its row, timed with the machine to itself.


def generation_job(name, bench, deadline, small):
    from tilewave.collect.timing.generation import GenerationBench
    from tilewave.graph.config import RunConfig

    case, model = case_of(name, None, small)
    generator = GenerationBench(model, case.batch, case.prompt, "dynamic", RunConfig(), bench.timer)
    cold = generator.time(3 if small else NEW, max_s=max(deadline - time.time() - 5, 3))
    new = max(cold.new, 2)  # There are fewer tokens if cuDNN's plans took too long to build.
    yield
    yield {"new": new, "cold": cold._asdict(), "runs": [generator.time(new)._asdict() for _ in range(ROUNDS)]}


def step_job(name, bench, deadline, small):
    from tilewave.graph.config import RunConfig

    case, model = case_of(name, None, small)
    step = bench.prepare_network(*case.step(model, static=False), RunConfig())
    yield
    plain_us = statistics.median(bench.timer.wall_us(step.call) for _ in range(7))
    yield {"new": NEW, "plain_us": plain_us} | bench.time(step)


def compiled_job(name, bench, deadline, small):
    from tilewave.graph.config import RunConfig

    case, model = case_of(name, LAYERS_COMPILED, small)
    step = bench.prepare_network(*case.step(model, static=True), RunConfig(compile=True))
    yield
    yield {"new": NEW} | min((bench.time(step) for _ in range(ROUNDS)), key=lambda row: row["graph_us"])


def host_job(name, bench, deadline, small):
    from tilewave.collect.timing.bench import plain_calls_us
    from tilewave.workflows.calibrate_host import PROBES

    probes = PROBES[4:6] if small else PROBES
    prepared = [bench.prepare(recipe) for recipe in probes]
    yield
    graphs_us = [bench.time(network)["graph_us"] for network in prepared]
    recipes = [json.loads(recipe.to_json()) for recipe in probes]
    yield {"probes": list(zip(recipes, graphs_us, plain_calls_us(prepared, bench.timer), strict=True))}


JOBS = {"generation": generation_job, "host": host_job, "step": step_job, "compiled": compiled_job}


def serve(connection, job, name, args, deadline, lock):
    """Prepare a job, say so, wait for its turn, and append its row to the file."""
    import torch
    import transformers

    from tilewave.collect.compiled import inductor
    from tilewave.collect.gpu.device import Device
    from tilewave.collect.gpu.timers import timer_for
    from tilewave.collect.timing.bench import Bench

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    if job == "compiled":
        inductor.leave_no_semaphore()
        inductor.benchmark_in_turns(lock)
    hardware, small = Device(args.device), args.device == "cpu"
    bench = Bench(timer_for(hardware.torch))
    facts = {"job": job, "name": name, "gpu": hardware.describe().key, "small": small, "software": hardware.software()}
    rows = JOBS[job](name, bench, deadline, small)
    next(rows)
    bench.timer.wait()
    connection.send("ready")
    connection.recv()
    with args.file.open("a") as file:
        print(json.dumps(facts | next(rows)), file=file)
    connection.send("done")
    connection.recv()  # Ending a process frees its memory, which would disturb the next one's turn.


def answered(connection, seconds):
    try:
        return bool(wait([connection], max(seconds, 0))) and bool(connection.recv())
    except (EOFError, OSError):
        return False


def measure(args):
    started, context = time.time(), multiprocessing.get_context("spawn")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # Each job has one core.
    deadline, workers = started + args.prepare_s, {}
    jobs = [(job, name) for job in args.jobs for name in ([""] if job == "host" else args.cases)]
    with tempfile.TemporaryDirectory() as folder:
        try:
            for job in jobs:
                ours, theirs = context.Pipe()
                process = context.Process(target=serve, args=(theirs, *job, args, deadline, Path(folder, "lock")))
                process.start()
                theirs.close()
                workers[job] = process, ours
            ready = [job for job, (_, pipe) in workers.items() if answered(pipe, deadline - time.time())]
            for job in workers.keys() - ready:
                print(*job, "failed, or was not ready in time", flush=True)
                workers[job][0].kill()
                workers[job][0].join()
            print(f"{len(ready)} of {len(jobs)} jobs are ready after {time.time() - started:.0f} s", flush=True)
            for job in ready:
                process, pipe = workers[job]
                if process.is_alive():
                    pipe.send("go")
                if not (timed := answered(pipe, TURN_S)):
                    process.kill()
                print(*job, "timed" if timed else "failed", f"after {time.time() - started:.0f} s", flush=True)
        finally:
            for process, _ in workers.values():
                process.kill()


def calibrated_host(probes, path):
    """Fit and save a host's costs from the timings of its networks, as `tilewave calibrate --host` does."""
    from tilewave.graph.zoo.recipe import Recipe
    from tilewave.models.fit.host_fit import adapt_host
    from tilewave.models.store import host_file
    from tilewave.predictor.host import typical_host
    from tilewave.workflows.calibrate_host import plain_calls

    records, graphs_us, eager_us = zip(*probes, strict=True)
    calls = plain_calls(list(map(Recipe.from_record, records)), graphs_us, eager_us)
    host_file.save(adapt_host(typical_host(), calls), path, {})
    return path


def comparisons(row, predictor):
    """Yield the name, the measured value and the prediction of each figure in a row."""
    from tilewave.graph.config import RunConfig
    from tilewave.predictor.generation.job import GenerationJob

    compiled, runs = row["job"] == "compiled", row.get("runs")
    case, model = case_of(row["name"], LAYERS_COMPILED if compiled else None, row["small"])
    job = GenerationJob(case.batch, case.prompt, row["new"], "static" if compiled else "dynamic")
    config = RunConfig(compile=compiled)
    if runs:
        plain = predictor.predict_generation_with(replace(config, mode="eager"), model, job)
        for title, field in ("total, ms", "total_ms"), ("first token, ms", "first_token_ms"), ("peak, MiB", "peak_mib"):
            if runs[0][field]:
                yield title, statistics.fmean(run[field] for run in runs), getattr(plain, field)
        return
    step = predictor.predict_generation_with(config, model, job).last_step
    yield "compiled step, ms" if compiled else "step in a CUDA graph, ms", row["graph_us"] / 1e3, step.ms
    if not compiled:
        step = predictor.predict_generation_with(replace(config, mode="eager"), model, job).last_step
        yield "step as a plain call, ms", row["plain_us"] / 1e3, step.ms


def score(args):
    import tilewave

    rows, figures = [json.loads(line) for line in args.file.read_text().splitlines()], {}
    probes = next((row["probes"] for row in rows if row["job"] == "host"), None)
    with tempfile.TemporaryDirectory() as folder:
        host = calibrated_host(probes, Path(folder, "host.json")) if probes else "typical"
        predictor = tilewave.Predictor(args.gpu or rows[0]["gpu"], host=host)
    print(f"{predictor.gpu}, with {'a calibrated' if probes else 'the typical'} host")
    for row in (row for row in rows if row["job"] != "host"):
        for title, measured, predicted in comparisons(row, predictor):
            figures.setdefault(title, []).append((row["name"], measured, predicted, predicted / measured - 1))
    for title, found in figures.items():
        print(f"\n{title:28}measured  predicted    error")
        for name, measured, predicted, error in found:
            print(f"  {name:22}{measured:12,.3f}{predicted:11,.3f}{error:+9.1%}")
        print(f"  {'mean error':45}{statistics.fmean(abs(error) for *_, error in found):9.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["measure", "score"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--device", default="cuda", help="cpu rehearses with tiny models")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--cases", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--prepare-s", type=float, default=55, help="jobs that are not ready by then are left out")
    parser.add_argument("--gpu", help="the model to predict with; default: that of the measured GPU")
    args = parser.parse_args()
    measure(args) if args.step == "measure" else score(args)
