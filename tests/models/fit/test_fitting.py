import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewave
from tilewave.datasets.splits import family_folds
from tilewave.graph.graph import Node
from tilewave.graph.op import op_from_json
from tilewave.models.evaluation import results
from tilewave.models.fit import kind_fit
from tilewave.models.model import Model
from tilewave.models.store import model_folder
from tilewave.models.training import train as training
from tilewave.models.training.planning import most_informative
from tilewave.models.training.settings import TrainingResources, TrainingSettings
from tilewave.models.tuning import studies


@pytest.fixture(scope="module")
def fitted(samples):
    parameters = kind_fit.default_parameters(len(samples)) | {"eta": 0.3}
    return kind_fit.fit_kind(samples.take(samples.family != "family0"), parameters, seed=0, effort=0.1)


def test_samples_hold_the_kernels_and_leave_out_the_graph_launch(samples):
    m, n, k = (samples.columns[size] for size in "mnk")
    assert [(kernel.name, kernel.tile_m) for kernel in samples.kernels[1:]] == [
        ("gemm_128x128", 128),
        ("gemm_64x64", 64),
    ]
    assert samples.kernel.tolist() == (1 + n % 2).tolist()
    assert samples.us == pytest.approx((3 + m * n * k / 3e8) * (1 + 2 * (n % 2)), rel=1e-5)


def test_the_choice_of_kernel_and_its_cost_carry_over_to_a_new_family(fitted, samples, h200):
    unseen = samples.take(samples.family == "family0")
    estimates = fitted.predict(unseen.columns, h200)
    assert estimates.kernel.tolist() == unseen.kernel.tolist()
    assert np.abs(estimates.us / unseen.us - 1).mean() < 0.08


def test_saving_and_loading_keeps_the_predictions(fitted, samples, h200, tmp_path):
    model_folder.save(Model({"matmul": fitted}, None, {}), tmp_path, {})
    loaded = model_folder.load(tmp_path).kinds["matmul"]
    np.testing.assert_array_equal(loaded.predict(samples.columns, h200), fitted.predict(samples.columns, h200))


def test_two_gpus_share_a_model_and_keep_their_own_times(synthetic, samples, tmp_path):
    datasets, out = [synthetic(), synthetic("NVIDIA H100", slowdown=2)], tmp_path / "model"
    training.train(datasets, out, TrainingSettings(2, 0, 0.05), TrainingResources(tmp_path / "work", 1, lambda _: None))
    graph = tilewave.Graph((Node(op_from_json(samples.ops[0]), "", (0, 1), (2,)),))
    fast, slow = (tilewave.Predictor(out / key).predict(graph).ms for key in ("h200", "h100"))
    assert slow / fast == pytest.approx(2, rel=0.3)
    assert results.load(out).operators["gpu"].value_counts().to_dict() == {"h200": 300, "h100": 300}
    with pytest.raises(tilewave.TilewaveError, match="several GPUs"):
        tilewave.Predictor(out)


def test_datasets_of_one_gpu_are_joined_unless_their_cudnn_differs(synthetic):
    first, other_gpu = synthetic(), synthetic("NVIDIA H100")
    joined = training.one_for_each_gpu([first, other_gpu, synthetic(run="again")])
    assert [(dataset.gpu.key, len(dataset.ops)) for dataset in joined] == [("h100", 300), ("h200", 600)]
    with pytest.raises(tilewave.TilewaveError, match="tilewave data merge --mix-versions"):
        training.one_for_each_gpu([first, synthetic(run="newer", cudnn="10")])


@pytest.mark.parametrize(("device", "message"), [("tpu", "must be cpu, cuda"), ("cuda:99", "sees no GPU")])
def test_a_device_that_cannot_train_is_refused_at_once(synthetic, tmp_path, device, message):
    with pytest.raises(tilewave.TilewaveError, match=message):
        training.train(
            [synthetic()], tmp_path / "out", TrainingSettings(), TrainingResources(tmp_path, 1, print, device)
        )
    assert not list(tmp_path.iterdir())


@pytest.fixture
def tried(samples, tmp_path, monkeypatch):
    """Runs a study, and returns the parameters that it tried and the best ones."""
    boost = kind_fit.boost

    def tune(journal, trials, seed=0):
        seen = []
        monkeypatch.setattr(
            kind_fit, "boost", lambda data, given, *rest: seen.append(given) or boost(data, given, *rest)
        )
        held_out = samples.family == "family0"
        defaults, tuning = (
            kind_fit.default_parameters(len(samples)),
            studies.Tuning(tmp_path / journal, trials, seed, 0.01),
        )
        return seen, studies.tune_booster(samples, held_out, defaults, tuning)

    return tune


def test_tuning_is_seeded_and_resumes_from_its_journal(tried, samples):
    whole, best = tried("whole.log", 4)
    assert len(whole) == 4 and best in whole and whole[0] == kind_fit.default_parameters(len(samples))
    assert tried("broken.log", 2)[0] == whole[:2]
    assert tried("broken.log", 4) == (whole[2:], best)
    assert tried("broken.log", 4) == ([], best)
    assert tried("other.log", 2, seed=50)[0][1] not in whole


@settings(max_examples=30)
@given(st.dictionaries(st.text("abc", min_size=1), st.integers(1, 30), min_size=4), st.integers(2, 4))
def test_folds_keep_each_family_whole_and_are_balanced(sizes, folds):
    rows = [name for name, size in sizes.items() for _ in range(size)]
    fold_of = family_folds(rows, folds)
    loads = np.bincount([fold_of[name] for name in rows], minlength=folds)
    assert fold_of.keys() == sizes.keys() and fold_of == family_folds(rows[::-1], folds)
    assert loads.min() > 0 and loads.max() - loads.min() <= max(sizes.values())


def test_folds_need_enough_families():
    with pytest.raises(tilewave.TilewaveError, match="at least 3 families, but there are 2"):
        family_folds(["a", "b", "a"], 3)


def test_planning_prefers_uncertainty_and_then_slow_operators():
    odd, same = np.arange(4000) % 2, np.ones(4000)
    uncertain = most_informative(0.15 * odd, 10 * same, 500, seed=0)
    slow = most_informative(0.05 * same, 2 + 40 * odd, 500, seed=0)
    assert odd[uncertain].mean() > 0.9 > odd[slow].mean() > 0.6
    assert len(set(uncertain)) == 500
    assert most_informative(0.15 * odd, 10 * same, 50, seed=0).tolist() == uncertain[:50].tolist()
