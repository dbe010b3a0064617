"""Datasets on disk: saving, journals, damage and merging."""

import dataclasses
import json
import resource
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from tilewave import TilewaveError
from tilewave.cli.modelling import data
from tilewave.datasets import packed_ops, store
from tilewave.datasets.dataset import Dataset
from tilewave.datasets.io.atomic import write_atomically
from tilewave.datasets.schema import FORMAT_VERSION, TABLES, Gpu, Run
from tilewave.datasets.writer import appending
from tilewave.graph.op import op_from_json, op_to_json
from tilewave.graph.zoo.recipe import Recipe
from tilewave.graph.zoo.survey import batch_of, checksum, survey_batch

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "dataset_format_1"  # Never write these again.
FORMAT_2 = FORMAT_1.with_name("dataset_format_2")
FORMAT_3 = FORMAT_1.with_name("dataset_format_3")  # The rows of format 2, packed.
FORMAT_4 = FORMAT_1.with_name("dataset_format_4")
FORMAT_5 = FORMAT_1.with_name("dataset_format_5")
GPU = Gpu("NVIDIA H200", "9.0", 132, 1980, 2**37, 4814.3, 2**26, 233472, 65536, 2048)


def run(name, gpu="NVIDIA H200", cudnn="9.19.0"):
    return Run(name, "2026-01-01T00:00:00+00:00", dataclasses.replace(GPU, name=gpu), {"cudnn": cudnn}, {})


def row(size):
    tensor = f'{{"dtype":"float32","shape":[{size}]}}'
    op = f'{{"name":"relu.default","args":[{tensor}],"outputs":[{tensor}]}}'
    return {"op": op, "us": size, "calls": 10, "spread": 0.25}


def write(folder, run, *sizes):
    with appending(folder, run) as writer:
        for size in sizes:
            writer.add("ops", row(size))
    return folder


def timings(folder):
    return sorted((found["us"], found["run"]) for found in store.load(folder).ops.to_pylist())


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.parquet")}


@pytest.fixture
def killed(tmp_path):
    """A folder as a kill leaves it: no tables, and a journal that ends in half a row."""
    with appending(tmp_path / "live", run("a")) as writer:
        for size in (1, 2, 3):
            writer.add("ops", row(size))
        folder = shutil.copytree(tmp_path / "live", tmp_path / "killed")
    journal = folder / store.JOURNAL
    journal.write_bytes(journal.read_bytes()[:-20])
    return folder


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_every_format_opens_whole(folder):
    expected = json.loads(folder.with_suffix(".json").read_text(encoding="utf-8"))
    dataset = store.load(folder)
    assert {name for name, table in dataset.tables.items() if len(table)} == expected.keys() - {"runs"}
    assert [found.to_record() for found in dataset.runs.values()] == expected.pop("runs")
    assert {name: dataset.tables[name].select(list(rows[0])).to_pylist() for name, rows in expected.items()} == expected
    ops, recipes = dataset.ops["op"].to_pylist(), dataset.networks["recipe"].to_pylist()
    assert [op_to_json(op_from_json(text)) for text in ops] == ops
    assert [Recipe.from_record(json.loads(text)).to_json() for text in recipes] == recipes


def test_a_packed_dataset_opens_whole():
    assert store.load(FORMAT_3) == store.load(FORMAT_2)
    assert "op" not in pq.read_schema(FORMAT_3 / "ops.parquet").names


def test_merging_packs_only_on_request(cli, tmp_path):
    for flags, version in ((["--pack"], 3), ([], 2)):
        assert cli("data", "merge", FORMAT_3, "--out", tmp_path, *flags).status == 0
        assert json.loads(pq.read_schema(tmp_path / "ops.parquet").metadata[b"tilewave"])["format"] == version
        assert store.load(tmp_path) == store.load(FORMAT_2)


@given(st.lists(st.text('[],{}0123456789.-e"#\u0100\u00e9', max_size=40), max_size=5))
def test_packing_keeps_any_text(records):
    table = pa.table({"op": pa.array(records, pa.string())})
    assert packed_ops.unpack(packed_ops.pack(table))["op"].to_pylist() == records


def test_a_form_with_too_few_sizes_is_damage(tmp_path):
    path = shutil.copytree(FORMAT_3, tmp_path / "copy") / "ops.parquet"
    table = pq.read_table(path)
    pq.write_table(table.drop_columns("op_sizes").append_column("op_sizes", [["7"] * len(table)]), path)
    with pytest.raises(TilewaveError, match=r"ops\.parquet.*fewer sizes"):
        store.load(path.parent)


def test_the_seeds_of_a_format_2_survey_still_give_their_shapes():
    survey = store.load(FORMAT_2).survey
    assert [checksum(survey_batch(int(seed))) for seed in survey["seed"].to_pylist()] == survey["checksum"].to_pylist()


def test_a_missing_survey_is_damage_only_since_format_2(tmp_path):
    assert not (FORMAT_1 / "survey.parquet").exists() and len(store.load(FORMAT_1).survey) == 0
    folder = shutil.copytree(FORMAT_2, tmp_path / "copy")
    (folder / "survey.parquet").unlink()
    with pytest.raises(TilewaveError, match=r"survey\.parquet is missing, damaged or not from tilewave"):
        store.load(folder)


@pytest.mark.parametrize("in_place", [False, True])
def test_merging_format_1_with_format_2_keeps_everything(tmp_path, in_place):
    old = shutil.copytree(FORMAT_1, tmp_path / "old")
    for path in old.glob("*.parquet"):  # The fixtures are from different GPUs, which would not merge.
        table = pq.read_table(path)
        header = table.schema.metadata[b"tilewave"].replace(b"NVIDIA H200", store.load(FORMAT_2).gpu.name.encode())
        pq.write_table(table.replace_schema_metadata({"tilewave": header}), path)
    out = shutil.copytree(old, tmp_path / "out") if in_place else tmp_path / "out"
    store.merge([FORMAT_2] if in_place else [old, FORMAT_2], out)
    merged, parts = store.load(out), [store.load(old), store.load(FORMAT_2)]
    assert merged.runs == parts[0].runs | parts[1].runs
    for name, table in merged.tables.items():
        expected = [found for part in parts for found in part.tables[name].to_pylist()]
        assert sorted(table.to_pylist(), key=str) == sorted(expected, key=str)


@pytest.mark.parametrize("written", range(len(TABLES) - 2))  # It has neither of the two later tables.
def test_format_1_still_opens_if_saving_it_as_format_2_is_cut_short(tmp_path, monkeypatch, written):
    folder, dataset, done = shutil.copytree(FORMAT_1, tmp_path / "copy"), store.load(FORMAT_1), []

    def write_some(path, content):
        if len(done) == written:
            raise KeyboardInterrupt
        done.append(write_atomically(path, content))

    monkeypatch.setattr(store, "write_atomically", write_some)
    with pytest.raises(KeyboardInterrupt):
        store.save(dataset, folder)
    assert store.load(folder) == dataset


@pytest.mark.parametrize("folder", [FORMAT_1, FORMAT_2], ids=lambda folder: folder.name)
def test_save_and_load_round_trip(tmp_path, folder):
    dataset = store.load(folder)
    store.save(dataset, tmp_path)
    assert store.load(tmp_path) == dataset
    assert {path.name for path in tmp_path.iterdir()} == {
        f"{name}.parquet" for name in TABLES if name not in ("compiled", "heuristic")
    }


def test_format_4_still_opens_whole(tmp_path):
    dataset = store.load(FORMAT_4)
    (network,) = dataset.compiled.to_pylist()
    assert (network["family"], len(network["kernels"])) == ("mlp", 12)
    assert sum(kernel["us"] for kernel in network["kernels"]) == pytest.approx(network["graph_us"], rel=0.1)
    assert {kernel["name"].startswith("triton") == bool(kernel["rows"]) for kernel in network["kernels"]} == {True}
    assert store.merge([FORMAT_4], tmp_path, pack=True) == store.load(tmp_path) == dataset


def test_format_5_still_opens_whole(tmp_path):
    dataset = store.load(FORMAT_5)
    rows = dataset.heuristic.to_pylist()
    assert [row["seed"] for row in rows] == ["conv_data_grad/0", "conv_filter_grad/0"]
    assert all(checksum(batch_of(row["seed"])) == row["checksum"] and row["choices"][0][:3] == "eng" for row in rows)
    assert dataset.summary()["heuristic_answers"] == 2043 and dataset.latest_run.journal_format == 5
    assert store.merge([FORMAT_5], tmp_path, pack=True) == store.load(tmp_path) == dataset


def test_bundled_dataset_loads_by_name():
    assert store.load("h200").gpu.key == "h200"
    with pytest.raises(TilewaveError, match="Did you mean 'h200'"):
        store.load("h2000")


@pytest.mark.parametrize(
    ("name", "key"),
    [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA GeForce RTX 4090", "rtx4090"), ("Tesla T4", "t4"), ("CPU", "cpu")],
)
def test_gpu_key(name, key):
    assert run("a", gpu=name).gpu.key == key


def test_rows_and_totals_survive_an_error_in_the_run(tmp_path):
    record = run("a")
    with pytest.raises(KeyboardInterrupt), appending(tmp_path, record) as writer:
        writer.add("ops", row(1))
        record.method["restarts"] = 2
        raise KeyboardInterrupt
    assert timings(tmp_path) == [(1, "a")]
    assert store.load(tmp_path).runs["a"].method == {"restarts": 2}
    assert not (tmp_path / store.JOURNAL).exists()


def test_torn_journal_keeps_its_whole_rows(killed):
    assert timings(killed) == [(1, "a"), (2, "a")]
    assert timings(write(killed, run("b"), 3)) == [(1, "a"), (2, "a"), (3, "b")]


def test_a_full_disk_during_a_run_is_an_error_that_loses_no_finished_row(tmp_path):
    limits, finished = resource.getrlimit(resource.RLIMIT_FSIZE), []
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))  # Room for the tables, but not for the journal.
    try:
        with pytest.raises(TilewaveError, match=r"cannot write .*journal"), appending(tmp_path, run("a")) as writer:
            for size in range(1, 1000):
                writer.add("ops", row(size))
                finished.append((size, "a"))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert finished and timings(write(tmp_path, run("b"), 5000)) == [*finished, (5000, "b")]


def test_save_that_was_cut_short_repeats_no_row(killed):
    store.save(store.load(killed), killed)
    (killed / "networks.parquet").unlink()
    assert timings(killed) == [(1, "a"), (2, "a")]


@pytest.mark.parametrize("line", [b"{oops", b'["ops", {"us": 1}]', b'["opz", {"op": "", "run": "a"}]', b"\xff"])
def test_damage_inside_a_journal_is_reported(killed, line):
    header, *rows = (killed / store.JOURNAL).read_bytes().split(b"\n")
    (killed / store.JOURNAL).write_bytes(b"\n".join([header, line, *rows]))
    with pytest.raises(TilewaveError, match=r"journal\.jsonl is damaged"):
        store.load(killed)


def flip_a_bit_of_a_time(path):
    column = pq.read_metadata(path).row_group(0).column(TABLES["ops"].names.index("us"))
    content = bytearray(path.read_bytes())
    content[column.data_page_offset - 2] ^= 1  # The end of the page before, which holds the values.
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage",
    [
        Path.unlink,
        flip_a_bit_of_a_time,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-50]),
        lambda path: pq.write_table(pa.table({"op": ["foreign"]}), path),
        lambda path: pq.write_table(pq.read_table(path).drop_columns("us"), path),
    ],
)
def test_damaged_or_foreign_table_is_reported_and_left_alone(tmp_path, damage):
    damage(write(tmp_path, run("a"), 1, 2) / "ops.parquet")
    before = files(tmp_path)
    for use in (store.load, lambda folder: write(folder, run("b"), 3), lambda folder: store.merge([FORMAT_1], folder)):
        with pytest.raises(TilewaveError, match=r"ops\.parquet is missing, damaged or not from tilewave"):
            use(tmp_path)
    assert files(tmp_path) == before


def test_newer_format_asks_for_a_newer_tilewave(killed, tmp_path, monkeypatch):
    journal = killed / store.JOURNAL
    journal.write_bytes(journal.read_bytes().replace(b'"format": %d' % FORMAT_VERSION, b'"format": 99'))
    with monkeypatch.context() as future:
        future.setattr(store, "FORMAT_VERSION", 99)
        store.save(Dataset.from_rows([run("a")], {}), tmp_path / "newer")
    for folder in (killed, tmp_path / "newer"):
        with pytest.raises(TilewaveError, match="has format 99 and needs a newer tilewave"):
            store.load(folder)


def test_other_paths_are_not_datasets(tmp_path):
    with pytest.raises(TilewaveError, match="is not a dataset"):
        store.load(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(TilewaveError, match="cannot write to"):
        write(tmp_path / "file", run("a"))


def test_failed_write_leaves_no_partial_file(tmp_path):
    (tmp_path / "taken").mkdir()
    with pytest.raises(TilewaveError, match="cannot write"):
        write_atomically(tmp_path / "taken", b"new")
    assert [path.name for path in tmp_path.iterdir()] == ["taken"]


def test_merge_is_idempotent_and_keeps_repeats_from_other_runs(tmp_path):
    a, b, out = write(tmp_path / "a", run("a"), 1, 2), write(tmp_path / "b", run("b"), 2, 3), tmp_path / "out"
    store.merge([a], out)
    merged = store.merge([b], out)
    assert timings(out) == [(1, "a"), (2, "a"), (2, "b"), (3, "b")]
    assert store.merge([b, a, a, out], out) == merged == store.load(out)


@pytest.mark.parametrize(
    ("other", "message"),
    [(run("b", gpu="NVIDIA H100"), "H100 and NVIDIA H200"), (run("b", cudnn="9.2.0"), "cuDNN 9.19.0 and 9.2.0")],
)
def test_other_systems_are_not_mixed_in(tmp_path, other, message):
    a, b = write(tmp_path / "a", run("a"), 1), write(tmp_path / "b", other, 2)
    with pytest.raises(TilewaveError, match=message):
        store.merge([b], a)
    with pytest.raises(TilewaveError, match=message):
        write(a, other, 2)
    assert timings(a) == [(1, "a")]


def test_mix_versions_allows_other_cudnn_but_no_other_gpu(tmp_path):
    a = write(tmp_path / "a", run("a"), 1)
    store.merge([write(tmp_path / "b", run("b", cudnn="9.2.0"), 2)], a, mix_versions=True)
    with pytest.raises(TilewaveError, match="one dataset for each GPU"):
        store.merge([write(tmp_path / "c", run("c", gpu="NVIDIA H100"), 3)], a, mix_versions=True)
    assert timings(a) == [(1, "a"), (2, "b")]


def test_second_writer_is_refused(tmp_path):
    with appending(tmp_path, run("a")) as writer:
        writer.add("ops", row(1))
        with pytest.raises(TilewaveError, match="another collector"):
            write(tmp_path, run("b"), 2)
        with pytest.raises(TilewaveError, match="another collector"):
            store.merge([FORMAT_1], tmp_path)
    assert timings(write(tmp_path, run("c"), 3)) == [(1, "a"), (3, "c")]


def test_commands_merge_and_summarise(tmp_path):
    extra, out = write(tmp_path / "extra", run("a"), 1, 2), str(tmp_path / "out")
    merged = CliRunner().invoke(data.app, ["merge", str(FORMAT_1), str(extra), "--out", out])
    assert "operators  6 distinct, in 6 rows" in merged.stdout
    facts = json.loads(CliRunner().invoke(data.app, ["summary", out, "--json"]).stdout)
    assert facts["operators_by_kind"] == {"elementwise": 3, "matmul": 1, "conv": 1, "attention": 1}
    assert (facts["gpus"], facts["networks"], facts["failures"], len(facts["runs"])) == (["NVIDIA H200"], 2, 1, 2)


def test_summary_of_a_run_without_rows(tmp_path):
    result = CliRunner().invoke(data.app, ["summary", str(write(tmp_path, run("a")))])
    assert "operators  0 distinct, in 0 rows" in result.stdout
