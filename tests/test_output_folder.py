import json
import os
import signal
from contextlib import nullcontext
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from qforge.core.errors import UserError
from qforge.core.files import write_text
from qforge.pipeline.output_folder import CONTEXT_FILE, files_in, staging
from tests import stopping


def publish(folder, files):
    with staging(folder) as stage:
        for name, text in files.items():
            (stage / name).parent.mkdir(parents=True, exist_ok=True)
            (stage / name).write_text(text)
        (stage / CONTEXT_FILE).write_text(json.dumps({"files": list(files)}))


def texts(folder):
    return {name: (folder / name).read_text() for name in files_in(folder) if name != CONTEXT_FILE}


def test_only_the_last_builds_own_files_are_removed(tmp_path):
    publish(tmp_path, {"a": "1", "old/deep/b": "1", "mixed/c": "1"})
    (tmp_path / "mixed/mine").write_text("mine")
    publish(tmp_path, {"a": "2"})
    assert texts(tmp_path) == {"a": "2", "mixed/mine": "mine"}
    assert not (tmp_path / "old").exists()


def test_a_first_build_that_fails_leaves_no_folder(tmp_path):
    with pytest.raises(KeyboardInterrupt), staging(tmp_path / "out") as stage:
        (stage / "half").write_text("")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("obstacle", ["quant", "quant/plan/mine"])
def test_nothing_moves_if_one_file_cannot(tmp_path, obstacle):
    publish(tmp_path, {"a": "1"})
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).write_text("mine")
    with pytest.raises(UserError, match="in the way"):
        publish(tmp_path, {"a": "2", "quant/plan": "2"})
    assert texts(tmp_path) == {"a": "1", obstacle: "mine"}


@pytest.mark.parametrize("context", ["", "[]", '{"files": 3}', '{"files": ["../outside", "link/outside"]}'])
def test_a_damaged_context_removes_nothing(tmp_path, context):
    folder = tmp_path / "out"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path)
    (folder / CONTEXT_FILE).write_text(context)
    (tmp_path / "outside").write_text("mine")
    with nullcontext() if "outside" in context else pytest.raises(UserError, match=CONTEXT_FILE):
        publish(folder, {"a": "1"})
    assert (tmp_path / "outside").read_text() == "mine"


def test_a_file_that_is_changed_or_made_while_the_build_runs_is_kept(tmp_path):
    publish(tmp_path, {"a": "1"})
    for name, problem in (("b", "b is no part"), ("a", "a has been changed")):
        with pytest.raises(UserError, match=problem), staging(tmp_path) as stage:
            (stage / "b").write_text("2")
            (tmp_path / name).write_text("mine")
        assert texts(tmp_path)[name] == "mine"


def test_a_changed_context_is_kept_and_a_deleted_file_is_no_loss(tmp_path):
    publish(tmp_path, {"a": "1"})
    (tmp_path / "a").unlink()
    publish(tmp_path, {"a": "2"})
    context = json.loads((tmp_path / CONTEXT_FILE).read_text())
    (tmp_path / CONTEXT_FILE).write_text(json.dumps(context | {"note": "the best so far"}))
    with pytest.raises(UserError, match=f"{CONTEXT_FILE} has been changed"):
        publish(tmp_path, {"a": "3"})


def test_hidden_files_of_the_user_stay(tmp_path):
    own = dict.fromkeys([".checkpoint/a.entry", ".lock", ".publishing/a", ".staging/a"], "mine")
    for name in own:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    (tmp_path / f".checkpoint/{'0' * 64}.entry").write_text("ours")
    publish(tmp_path, {"a": "1"})
    assert texts(tmp_path) == own | {"a": "1"}


@pytest.mark.parametrize(
    ("seconds", "edited"),
    [((-2, -1), False), ((0.15, 0.3), False), ((-1, 5), True)],
    ids=["as_built", "copied", "edited"],
)
def test_a_folder_without_hashes_is_judged_by_its_dates(tmp_path, seconds, edited):
    for name, later in {"a": seconds[0], "b": seconds[1], CONTEXT_FILE: 0}.items():
        (tmp_path / name).write_text('{"files": ["a", "b"]}')
        os.utime(tmp_path / name, (0, 1e9 + later))
    with pytest.raises(UserError, match="b has been changed") if edited else nullcontext():
        publish(tmp_path, {"a": "2"})
    assert (tmp_path / "b").exists() == edited


@pytest.mark.parametrize("model", ["axera/build/compiled.axmodel", "ascend/model.om", "gx/net.h"])
def test_a_vendors_model_is_renamed_once_its_hand_off_changes(tmp_path, model, heard):
    def hand_off(version, report=""):
        return {f"{model.split('/')[0]}/config.yaml": f"OUTPUT_FILE: net.h # {version}", "report": report}

    publish(tmp_path, hand_off(0))
    (tmp_path / model).parent.mkdir(exist_ok=True)
    for version in (0, 1):
        (tmp_path / model).write_text(f"from {version}")
        publish(tmp_path, hand_off(version, "another report"))
        assert (tmp_path / model).exists()
        publish(tmp_path, hand_off(version + 1))
    kept = {name: text for name, text in texts(tmp_path).items() if name.startswith(model)}
    assert kept == {f"{model}.outdated": "from 0", f"{model}.outdated1": "from 1"}
    assert len(heard.warnings) == 2


def test_ctrl_c_waits_until_every_file_has_moved(tmp_path, monkeypatch, request):
    publish(tmp_path, {"a": "1", "b": "1"})
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    move = Path.replace

    def interrupted_move(source, destination):
        signal.raise_signal(signal.SIGINT)
        return move(source, destination)

    monkeypatch.setattr(Path, "replace", interrupted_move)
    with pytest.raises(KeyboardInterrupt):
        publish(tmp_path, {"a": "2", "b": "2"})
    assert texts(tmp_path) == {"a": "2", "b": "2"}


def test_a_kill_at_any_moment_never_mixes_two_builds(tmp_path):
    old, new = {"a": "1", "gone/b": "1", "z/c": "1"}, {"a": "2", "new/b": "2", "z/c": "2"}
    outcomes = []
    for moment in count(1):
        publish(folder := tmp_path / str(moment), old)
        if stopping.run(partial(stopping.Moments(moment).during, partial(publish, folder, new))) == 0:
            break
        seen = {name: text for name, text in texts(folder).items() if name[0] != "."}
        assert seen in (old, new) if (folder / CONTEXT_FILE).exists() else len(set(seen.values())) < 2
        with pytest.raises(ZeroDivisionError), staging(folder):
            raise ZeroDivisionError
        outcomes.append([old, new].index(texts(folder)))
        assert json.loads((folder / CONTEXT_FILE).read_text())["files"] == list(texts(folder))
        assert not list(folder.glob(".*"))
    assert outcomes == sorted(outcomes) and min(map(outcomes.count, (0, 1))) > 5


def test_new_files_are_on_the_disk_before_the_old_ones_go(tmp_path, monkeypatch):
    publish(tmp_path, {"a": "1"})
    old_text_when_forced = {}
    monkeypatch.setattr(
        os, "fsync", lambda file: old_text_when_forced.update({os.fstat(file).st_ino: texts(tmp_path)["a"]})
    )
    publish(tmp_path, {"a": "2", "deep/b": "2"})
    for name in ("", "a", "deep/b", CONTEXT_FILE):
        assert old_text_when_forced[(tmp_path / name).stat().st_ino] == "1"
    write_text(tmp_path / "a", "3")
    assert old_text_when_forced[(tmp_path / "a").stat().st_ino] == "2"
