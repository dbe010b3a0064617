"""`tilewave data`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from ..shared import options
from ..shared.outputs import checked_file, checked_folder
from ..shared.printing import log

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Summarise, merge, import and export datasets.")


@app.command()
def summary(
    dataset: Annotated[str, typer.Argument(help="A dataset folder, or a bundled GPU's name.")] = "h200",
    as_json: options.Json = False,
) -> None:
    """Print what a dataset holds, and how it was measured."""
    from ...datasets import store

    facts = store.load(dataset).summary()
    print(json.dumps(facts) if as_json else _describe(facts))


@app.command()
def merge(
    sources: Annotated[list[str], typer.Argument(help="Dataset folders, or bundled GPUs' names.")],
    out: Annotated[Path, typer.Option(help="The folder to write. Rows that it already holds are kept.")],
    mix_versions: Annotated[bool, typer.Option("--mix-versions", help="Allow different cuDNN versions.")] = False,
    pack: Annotated[bool, typer.Option("--pack", help="Store the operators a quarter smaller, in format 3.")] = False,
) -> None:
    """Join datasets of one GPU."""
    from ...datasets import store

    out = checked_folder(out, sources)
    print(_describe(store.merge(sources, out, mix_versions=mix_versions, pack=pack).summary()))


@app.command("import")
def import_(
    file: Annotated[Path, typer.Argument(help="A CSV file with the columns op, shape, and ms or us.")],
    out: Annotated[Path, typer.Option(help="The folder to write. Rows that it already holds are kept.")],
    gpu: Annotated[
        str | None, typer.Option(help="The card: a bundled name or a spec file. Default: as the gpu column says.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="For rows without one: fp32 (default), tf32, strict-fp32, fp16 or bf16.")
    ] = None,
    layout: Annotated[str | None, typer.Option(help="For rows without one: nchw (default) or nhwc.")] = None,
    as_json: options.Json = False,
) -> None:
    """Make a dataset from operator timings that were measured elsewhere."""
    from ...datasets import store
    from ...datasets.csv.importer import read_timings

    out = checked_folder(out, [file, gpu])
    facts = store.add([read_timings(file, gpu=gpu, precision=precision, layout=layout)], out).summary()
    print(json.dumps(facts) if as_json else _describe(facts))


@app.command()
def export(
    dataset: Annotated[str, typer.Argument(help="A dataset folder, or a bundled GPU's name.")],
    file: Annotated[Path, typer.Argument(help="The .csv file to write.")],
) -> None:
    """Write a dataset's operator timings as CSV."""
    from ...datasets import store
    from ...datasets.csv.exporter import write_timings

    target, loaded = checked_file(file, [dataset]), store.load(dataset)
    write_timings(loaded, target)
    print(f"wrote {loaded.ops.num_rows:,} operator timings to {file}")
    if len(loaded.compiled):
        log(f"The file holds only operators, so it leaves out the {len(loaded.compiled):,} compiled networks.")


def _describe(facts: dict[str, Any]) -> str:
    compiled = f"compiled   {facts['compiled_networks']:,} networks, from {facts['compiled_families']:,} families"
    heuristic = f"heuristic  {facts['heuristic_answers']:,} answers of cuDNN, for operators that were not run"
    lines = [
        f"GPU        {', '.join(facts['gpus'])}",
        f"operators  {facts['operators']:,} distinct, in {facts['operator_rows']:,} rows",
        *(f"  {kind:<12} {count:>8,}" for kind, count in facts["operators_by_kind"].items()),
        f"networks   {facts['networks']:,}, from {facts['network_families']:,} families",
        *([compiled] if facts["compiled_networks"] else []),
        f"surveyed   {facts['surveyed']:,} operators, for their kernels alone",
        *([heuristic] if facts["heuristic_answers"] else []),
        f"failures   {facts['failures']:,}",
    ]
    if facts["median_spread"] is not None:
        lines.append(f"spread     {facts['median_spread']:.1%} at the median")
    for run in facts["runs"]:
        versions = (
            f"{name} {run['software'][name]}" for name in ("torch", "cudnn", "driver") if name in run["software"]
        )
        line = f"run        {run['started'] or 'undated'}  {run['method'].get('source', '')}  {', '.join(versions)}"
        lines.append(line.rstrip())
    return "\n".join(lines)
