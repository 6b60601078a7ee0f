import csv
import json
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from markdown_it import MarkdownIt

from qforge.cli import main
from qforge.report.comparison import trials
from qforge.report.comparison.pareto import pareto_of
from qforge.report.comparison.table import Table
from qforge.report.comparison.trials import Trial, find_trials
from tests.report.models import HOSTILE, recorded, swept


@pytest.fixture
def compare(tmp_path, capsys):
    def command(*arguments, status=0):
        assert main(["compare", str(tmp_path), *map(str, arguments)]) == status
        out, err = capsys.readouterr()
        if status:
            return err
        with (tmp_path / "compare.csv").open(encoding="utf-8-sig", newline="") as file:
            return SimpleNamespace(table=cells(out), csv=list(csv.DictReader(file)), err=err)

    return command


def cells(markdown):
    """The rows as a Markdown reader sees them. A cell that it takes for markup fails."""
    rows = []
    for token in MarkdownIt().enable(["table", "strikethrough"]).parse(markdown):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "inline":
            assert {child.type for child in token.children} <= {"text"}
            rows[-1].append("".join(child.content for child in token.children))
    return rows


def test_seeds_are_averaged_and_failures_shown(tmp_path, compare):
    for number, (seed, sqnr_db) in enumerate([(0, 10.0), (1, 12.0), (2, 17.0), (2, 17.0)]):
        recorded(tmp_path / str(number), ["quant=minmax", f"seed={seed}", "x=1"], seed=seed, sqnr_db=sqnr_db)
    recorded(tmp_path / "9", ["quant=solve", "seed=0", "x=1"], enable_solver=True)
    swept(tmp_path / "10", ["quant=kl", "seed=0", "x=1"], status=2, error="No such thing.")
    swept(
        recorded(tmp_path / "11", seed=1), ["quant=solve", "seed=1", "x=1"], status=1
    )  # over an older build
    result = compare("--figures", "sqnr_db", "seconds")
    assert result.table == [
        ["quant", "Seeds", "SQNR (dB)", "Build time (s)", "Not counted"],
        ["minmax", "3", "13.0 ± 3.6", "2.0", ""],
        ["solve", "1", "30.0", "2.0", "1 failed"],
        ["kl", "0", "", "", "1 failed"],
    ]
    assert float(result.csv[0]["sqnr_db_std"]) == pytest.approx(np.std([10, 12, 17], ddof=1))
    assert "No such thing." in result.err
    assert cells((tmp_path / "compare.md").read_text(encoding="utf-8")) == result.table


def test_builds_that_differ_are_never_averaged(tmp_path, compare):
    recorded(tmp_path / "one/0", ["seed=0"], weight_bits=4, device="cuda:0")
    recorded(tmp_path / "one/1", ["seed=1"], weight_bits=4, device="cuda:1", seed=1)
    recorded(tmp_path / "one", weight_bits=8)
    recorded(tmp_path / "two/deep/0", ["seed=0"], weight_bits=4, model="b")
    rows = compare(tmp_path / "one").csv
    assert list(rows[0])[:3] == ["quant.weight_bits", "model and data", "seeds"]
    assert [(row["quant.weight_bits"], row["seeds"]) for row in rows] == [("8", "1"), ("4", "2"), ("4", "1")]


@pytest.mark.parametrize(("typed", "column"), [("ax650", [None, None]), ("generic", ["generic", "ax650"])])
def test_a_single_build_has_a_target_to_compare_with_a_sweeps(tmp_path, compare, typed, column):
    recorded(tmp_path / "a_sweep/0", [f"target={typed}"], weight_bits=4)
    recorded(tmp_path / "single", weight_bits=8)
    assert [row.get("target") for row in compare().csv] == column


def test_a_searchs_numbers_are_short_except_in_the_csv(tmp_path, compare):
    recorded(tmp_path / "0", ["damping=0.012345678901234"])
    swept(tmp_path / "1", ["damping=0.99995"], status=1)
    (tmp_path / "1/.qforge-staging").mkdir()
    result = compare()
    assert [(row[0], row[-1]) for row in result.table[1:]] == [("0.01235", ""), ("0.99995", "1 unfinished")]
    assert result.csv[0]["damping"] == "0.012345678901234"


def test_odd_folders_are_named_or_passed_over(tmp_path, compare, monkeypatch):
    monkeypatch.setattr(trials, "LARGEST_RECORD", 200_000)
    recorded(tmp_path / "good")
    damage = {"cut": '{"outputs', "list": "[]", "deep": "[" * 100_000, "large": " " * 200_001, "other": "{}"}
    for name, text in damage.items():
        (recorded(tmp_path / name) / "metrics.json").write_text(text)
    (recorded(tmp_path / "pipe") / "metrics.json").unlink()
    os.mkfifo(tmp_path / "pipe/metrics.json")
    recorded(tmp_path / "running/.qforge-staging")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "foreign").mkdir()
    for name in ("trial.json", "metrics.json", "build_context.json"):
        (tmp_path / "foreign" / name).write_text('{"status": "COMPLETED", "versions": 3}')
    states = {trial.folder.name: trial.state for trial in find_trials([tmp_path])}
    assert states == dict.fromkeys([*damage, "pipe"], "damaged") | {
        "good": "finished",
        "running": "unfinished",
    }
    assert sorted(row["not_counted"] for row in compare().csv) == ["", "6 damaged, 1 unfinished"]


def test_no_value_in_a_record_makes_it_crash(tmp_path, compare):
    def places(data):
        for key, value in data.items():
            yield data, key
            if isinstance(value, dict) and key != "config":
                yield from places(value)

    chance = random.Random(0)
    odd = [None, "x", "\ud800", [], {}, [1], True, -1, 1e308, 10**400, float("nan"), {"a": None}]
    for number in range(150):
        folder = recorded(tmp_path / str(number), [f"k={number % 40}"], seed=number)
        path = chance.choice(sorted(folder.iterdir()))
        data = json.loads(path.read_text())
        holder, key = chance.choice(list(places(data)))
        holder[key] = chance.choice(odd)
        path.write_text(json.dumps(data))
    assert 0 < sum(int(row["seeds"]) for row in compare().csv) < 150


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_records_that_an_editor_saved_are_read(tmp_path, compare, encoding):
    for path in recorded(tmp_path / "0", []).iterdir():
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert compare().csv[0]["sqnr_db"] == "30.0"


def test_text_stays_text(tmp_path, compare):
    values = [HOSTILE, "=1+1", "@a", "-1+A1", " +1", "a|b *c* _d_ `e` [f](g) ~~h~~ \\", "-1", "a\n\x1b[2J"]
    for number, value in enumerate(values):
        recorded(tmp_path / str(number), [f"@key={value}"], sqnr_db=-3.0)
    result = compare()
    assert [row[0] for row in result.table[1:]] == [*map(str.strip, values[:-1]), "a \\x1b[2J"]
    assert [row["'@key"] for row in result.csv][1:7] == ["'=1+1", "'@a", "'-1+A1", "' +1", values[5], "-1"]
    assert result.csv[0]["sqnr_db"] == "-3.0"


@pytest.mark.parametrize("minimize", [False, True])
def test_the_front_is_the_rows_that_none_beats(tmp_path, minimize):
    rng = np.random.default_rng(0)
    for _ in range(30):
        pairs = rng.integers(6, size=(12, 2)).tolist()
        table = Table(
            [
                Trial(
                    tmp_path,
                    overrides={"n": str(n)},
                    figures={"latency_ms": x, "metric.m": y if minimize else -y},
                )
                for n, (x, y) in enumerate(pairs)
            ]
        )
        front = pareto_of(table, None, "metric.m", minimize=minimize).front
        assert sorted(point.row.number - 1 for point in front) == [
            n for n, p in enumerate(pairs) if not any(q != p and q[0] <= p[0] and q[1] <= p[1] for q in pairs)
        ]


@pytest.mark.parametrize(("latency_ms", "chosen"), [(1.01, "weight_bytes"), (1.03, "latency_ms")])
def test_the_plot_is_against_a_cost_that_really_varies(tmp_path, latency_ms, chosen):
    figures = [{"sqnr_db": 9, "latency_ms": x, "weight_bytes": size} for x, size in ((1, 5), (latency_ms, 9))]
    table = Table([Trial(tmp_path, overrides={"n": str(each)}, figures=each) for each in figures])
    assert pareto_of(table, None, None, minimize=False).x_figure == chosen


def test_the_flags_choose_the_axes_and_the_folder(tmp_path, compare):
    recorded(tmp_path / "0", ["k=0"])
    compare()
    compare("--x", "weight_bytes", "--y", "cosine", "--output_dir", tmp_path / "elsewhere")
    usual, chosen = (
        (tmp_path / name / "compare.html").read_text(encoding="utf-8") for name in (".", "elsewhere")
    )
    assert 'Estimated latency (ms)</text><text y="-10">SQNR (dB)' in usual
    assert 'Weights (bytes)</text><text y="-10">Cosine' in chosen


def test_bad_arguments_are_named_and_nothing_is_written(tmp_path, compare):
    assert "no qforge build" in compare(status=2)
    recorded(tmp_path / "0")
    assert "absent is not a folder" in compare(tmp_path / "absent", status=2)
    assert "Did you mean 'sqnr_db'" in compare("--y", "sqnr", status=2)
    assert "needs --y" in compare("--minimize", status=2)
    assert "Cannot write" in compare("--output_dir", tmp_path / "0/metrics.json", status=2)
    assert [path.name for path in tmp_path.iterdir()] == ["0"]


def test_a_sweep_in_which_all_failed_is_shown_without_torch(tmp_path):
    swept(tmp_path / "0", ["quant=kl"], status=3, error="A check failed.")
    script = "import sys, qforge.cli; sys.exit(qforge.cli.main(sys.argv[1:]) or 'torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, "compare", tmp_path], check=True)
    assert "A check failed." in (tmp_path / "compare.html").read_text(encoding="utf-8")
