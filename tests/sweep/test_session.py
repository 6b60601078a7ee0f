import shlex
from pathlib import Path

import pytest
import yaml

from qforge import load_config
from qforge.cli import main
from qforge.config.hydra_state import in_plain_words
from qforge.config.paths import CONF
from qforge.core.locking import locked
from qforge.pipeline.unused import warn_about_unused_settings
from tests.sweep import stand_in
from tests.sweep.stand_in import BROKEN, MISMATCH, REFUSED, read

pytestmark = pytest.mark.usefixtures("no_worker")

SEARCH = ("hydra/sweeper=optuna", "eval.search_share=0.5")
EVERY_POINT = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "eval.search_share=0.5")
STUDIES = sorted(Path(__file__).parents[2].glob("experiments/*/sweep/study.yaml"))


@pytest.fixture
def built(sweep, monkeypatch):
    configs = []

    def build(config):
        configs.append(config)
        stand_in.build(config)

    monkeypatch.setattr("qforge.cli.sweep.start_build", build)
    return configs


def optunas_results():
    return yaml.safe_load(Path("out/optimization_results.yaml").read_text())


def test_a_search_steers_by_the_search_split(sweep, capsys):
    assert sweep(*EVERY_POINT, "quant.weight_bits=2,4,8") == 0
    assert optunas_results()["best_params"] == {"quant.weight_bits": 4}
    printed = capsys.readouterr().out
    assert "top1 90 on the search split; top1 54 on the reported one" in printed
    assert "qforge compare out" in printed
    assert list(Path().iterdir()) == [Path("out")]


@pytest.mark.parametrize(("cost", "values"), [("latency_ms", [0.4, 0.2]), ("weight_bytes", [4000, 2000])])
def test_a_second_objective_gives_optunas_own_pareto_front(sweep, capsys, cost, values):
    assert sweep(*EVERY_POINT, "quant.weight_bits=2,4,8", f"eval.objectives=[accuracy,{cost}]") == 0
    theirs = sorted((solution["values"] for solution in optunas_results()["solutions"]), reverse=True)
    assert theirs == [[90, values[0]], [88, values[1]]]
    ours = [line for line in capsys.readouterr().out.splitlines() if line.startswith("    qforge")]
    assert [line.partition("weight_bits=")[2][0] for line in ours] == ["4", "2"]


def test_the_seed_decides_what_a_search_tries(sweep, built):
    for seed in (1, 1, 2):
        assert sweep("sweep=solver", f"seed={seed}", "hydra.sweeper.n_trials=1") == 0
    first, again, other = (config.quant.solver.damping for config in built)
    assert first == again != other


def test_a_search_goes_on_after_failures_and_learns_past_its_random_start(sweep):
    space = (f"seed=0,{REFUSED}", "quant.weight_bits=range(2,8)", "eval.objectives=[top1,latency_ms]")
    assert sweep(*SEARCH, *space, "hydra.sweeper.n_trials=8", "hydra.sweeper.sampler.n_startup_trials=2") == 2
    trials = read("trial")
    assert len(trials) == 8
    assert {(t["status"], f"seed={REFUSED}" in t["overrides"]) for t in trials} == {(0, False), (2, True)}


@pytest.mark.parametrize("sampler", [SEARCH, EVERY_POINT])
def test_a_search_in_which_all_fail(sweep, capsys, sampler):
    assert sweep(*sampler, f"seed={REFUSED}", "quant.weight_bits=4,8", "hydra.sweeper.n_trials=2") == 2
    assert capsys.readouterr().err.endswith("2 of 2 trials failed: 0, 1.\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep=ranges input=m.onnx", "A search needs eval.dataset"),
        ("hydra/sweeper=optuna seed=1,2", "set eval.search_share"),
        ("sweep=ranges hydra.sweeper.direction=minimize", "eval.objectives decides it"),
        ("sweep=ranges hydra.sweeper.n_jobs=0", "must be at least 1"),
        ("sweep=ranges hydra.sweeper.storage=sqlite:///o.db", "storage cannot be set"),
        ("sweep=solver quant.solver.damping=interval(1,0.1)", "Optuna cannot search this space"),
        ("sweep=latncy", "Did you mean 'latency'"),
        ("eval.objectives=[top5]", "'top5' is not one of"),
        ("eval.objectives=[latency_ms]", "a kind of accuracy, and then"),
        ("eval.objectives=[top1],[cosine]", "one list for a whole sweep"),
        ("hydra/launcher=joblib hydra.launcher.n_jobs=0", "must not be 0"),
    ],
)
def test_a_sweep_that_cannot_work_starts_no_trial(sweep, capsys, arguments, message):
    assert sweep(*arguments.split()) == 2
    assert message in capsys.readouterr().err
    assert read("trial") == []


def test_a_missing_plug_in_names_its_extra():
    error = Exception("In 'sweep/size': Could not find 'hydra/sweeper/optuna'\n\nAvailable options...")
    assert in_plain_words(error).endswith("pip install 'qforge[optuna]'")


def test_objectives_are_unused_by_one_build(heard):
    warn_about_unused_settings(load_config(["eval.objectives=[top1]"]))
    assert "eval.objectives (this is no sweep)" in heard.warnings[0]


def test_the_printed_command_builds_the_best_trial(sweep, built, capsys, monkeypatch):
    Path("my file.json").write_text('{"input": "it is.onnx", "eval": {"dataset": "d"}}')
    text = "quant.calibration_method=MSE,KL"
    assert sweep("sweep=size", "config=my file.json", text, "hydra.sweeper.n_trials=1") == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("    qforge"))
    monkeypatch.setattr("qforge.cli.hydra_entry.start_build", lambda config, _: built.append(config))
    assert main(shlex.split(line)[1:]) == 0
    trial, alone = built
    assert alone.output_dir == "outputs/trial-0"
    alone.output_dir = trial.output_dir
    assert alone == trial


@pytest.mark.parametrize(
    "path", [*sorted(CONF.glob("sweep/*.yaml")), *STUDIES], ids=lambda path: "/".join(path.parts[-3::2])
)
def test_each_shipped_sweep_sets_only_what_takes_effect(sweep, built, heard, path):
    if path in STUDIES:
        space = yaml.safe_load(path.read_text())["hydra"]["sweeper"]["params"]
        last = [f"{key}={str(values).split(',')[-1].strip()}" for key, values in space.items()]
        assert sweep("--config-dir", str(path.parents[1]), "sweep=study", *last) == 0
    else:
        assert sweep(f"sweep={path.stem}", "hydra.sweeper.n_trials=1") == 0
    (config,) = built
    warn_about_unused_settings(config)
    assert heard.warnings == []


def test_an_earlier_sweeps_trials_are_not_ranked(sweep, capsys):
    assert sweep("quant.weight_bits=2,8") == sweep("quant.weight_bits=4") == 0
    printed = capsys.readouterr()
    assert "out also holds 1 of an earlier sweep's trials" in printed.err
    assert "top1 54" in printed.out.rpartition("The best trial")[2]


def test_a_sweep_has_one_folder_whatever_its_name_refers_to(sweep):
    assert main(["-m", "output_dir=run-${seed}", f"seed=0,{REFUSED}"]) == 2
    assert [path.name for path in Path().iterdir()] == ["run-0"]


def test_two_sweeps_cannot_share_a_folder(sweep, capsys):
    with locked(Path("out"), "sweep"):
        assert sweep("seed=0") == 2
    assert "another sweep is writing to out" in capsys.readouterr().err


def test_a_broken_trial_is_scored_like_any_other(sweep, capsys):
    assert sweep(*EVERY_POINT, f"seed={BROKEN}", "quant.weight_bits=4,8") == 3
    assert optunas_results()["best_params"] == {"quant.weight_bits": 4}
    assert sweep(f"seed=0,{BROKEN}") == 0
    assert capsys.readouterr().err.endswith("1 of 2 trials are broken: 1.\n")
    assert sweep(f"seed=0,{MISMATCH}") == 3  # the earlier trial's figures are not taken for its own
    assert [trial["status"] for trial in read("trial")] == [0, 3]


@pytest.mark.parametrize("name", ["multirun.yaml", "1/trial.json"])
@pytest.mark.parametrize("was_ours", [False, True])
def test_the_users_files_stop_a_sweep_before_its_first_trial(sweep, built, capsys, name, was_ours):
    if was_ours:
        assert sweep("seed=0,1") == 0
        built.clear()
    Path("out/1").mkdir(parents=True, exist_ok=True)
    Path("out", name).write_text("mine")
    assert sweep("seed=0,1") == 2
    assert f"out/{name}" in capsys.readouterr().err
    assert not built and Path("out", name).read_text() == "mine"
