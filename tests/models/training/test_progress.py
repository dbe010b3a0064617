"""What `tilewave train` says before it starts, and how it reckons the time that is left."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tilewave import TilewaveError
from tilewave.cli.shared.progress import duration, showing_training
from tilewave.models.training import train as training
from tilewave.models.training.estimate import TrainingLoad, stage_times_s
from tilewave.models.training.progress import TrainingProgress, TrainingStage, TrainingStatus
from tilewave.models.training.settings import TrainingResources, TrainingSettings


def test_resumed_work_counts_as_done_and_does_not_set_the_pace():
    shown, now = [], [0]
    progress = TrainingProgress({TrainingStage.FITTING: 480, TrainingStage.GNNS: 120}, shown.append, lambda: now[0])
    progress.begin(TrainingStage.FITTING, resumed=0.75)
    assert shown[-1] == (TrainingStage.FITTING, pytest.approx(0.6), 240)
    now[0] = 60
    progress.advance(0.5)
    assert shown[-1] == (TrainingStage.FITTING, pytest.approx(0.7), 180)
    now[0] = 360  # Three times as slow as estimated, which counts as much as the estimate does.
    progress.begin(TrainingStage.GNNS)
    assert shown[-1] == (TrainingStage.GNNS, pytest.approx(0.8), 240)
    assert list(progress.through("ab", [3, 1])) == ["a", "b"]
    assert [status.left_s for status in shown[-2:]] == [60, 0] and shown[-1].done == 1


@settings(max_examples=50, derandomize=True)
@given(st.integers(10, 10**6), st.integers(0, 10**4), st.floats(0.01, 10), st.integers(1, 16))
def test_the_estimate_grows_with_the_work_and_shrinks_with_the_resources(rows, networks, effort, jobs):
    def total_s(rows=rows, networks=networks, effort=effort, jobs=jobs, device="cpu"):
        workload = TrainingLoad({"conv": rows, "copy": 500}, networks=networks)
        return sum(stage_times_s(workload, TrainingSettings(effort=effort), jobs, device).values())

    assert total_s() < min(total_s(rows=2 * rows), total_s(networks=networks + 1), total_s(effort=2 * effort))
    assert total_s() >= max(total_s(jobs=jobs + 1), total_s(device="cuda"))


def test_the_workload_names_what_will_be_fitted(synthetic):
    assert str(TrainingLoad.of([synthetic()])) == "matmul to 300 operators"
    large = TrainingLoad(dict.fromkeys("abcdefg", 100_000), networks=2000, steps=50, compiled=120)
    assert str(large).startswith("7 operator kinds to 700,000 operators, and the GNNs to 2,050 networks")
    assert large.needs_gpu and not TrainingLoad.of([synthetic()]).needs_gpu
    with pytest.raises(TilewaveError, match="conv: the data has 0"):
        TrainingLoad.of([synthetic()], ["conv"])


def test_the_estimate_does_not_wait_for_pytorch(tmp_path):
    code = "import sys, tilewave.models.training.estimate; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "False\n"


def test_a_second_run_finds_its_fits_done(synthetic, tmp_path):
    def done_as_fitting_begins():
        shown, datasets = [], [synthetic()]
        resources = TrainingResources(
            tmp_path, 1, print, progress=TrainingProgress({TrainingStage.FITTING: 1}, shown.append)
        )
        training.operator_training(datasets, TrainingSettings(2, 0, 0.01), resources)[0].fit(datasets)
        return next(status.done for status in shown if status.stage == TrainingStage.FITTING)

    assert [done_as_fitting_begins(), done_as_fitting_begins()] == [0, 1]
    next(tmp_path.glob("*/matmul-0.npz")).unlink()
    assert 0.5 < done_as_fitting_begins() < 1


@pytest.mark.parametrize("terminal", [False, True])
def test_a_terminal_gets_a_bar_and_a_log_a_line_for_each_stage(monkeypatch, capsys, terminal):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    monkeypatch.setattr("tilewave.cli.shared.progress._LOG_EVERY_S", 10**9)
    monkeypatch.setenv("TERM", "xterm")
    lines = []
    with showing_training(lines.append) as show:
        for status in (
            TrainingStatus(TrainingStage.TUNING, 0.1, 600),
            TrainingStatus(TrainingStage.TUNING, 0.2, 500),
            TrainingStatus(TrainingStage.GNNS, 0.9, 42),
        ):
            show(status)
    expected = ["10%, 10 min left: tuning the boosters", "90%, 40 s left: training the GNNs"]
    assert (lines, expected[1] in capsys.readouterr().err) == (([], True) if terminal else (expected, False))


def test_durations_are_rounded():
    assert list(map(duration, (0, 34, 56, 1000, 9000))) == ["10 s", "30 s", "1 min", "17 min", "2.5 h"]
