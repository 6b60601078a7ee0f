import gzip
import os
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from qforge.core.errors import UserError
from qforge.data import archive
from qforge.data.archive import open_archive
from tests.data.datasets import calibration, npy, npz, pack, spec

KINDS = ["d.tar", "d.tar.gz", "d.tar.xz", "d.zip", "d"]


def contents(path):
    opened = open_archive(str(path))
    return dict(zip(opened.names, opened.read(opened.names), strict=True))


@pytest.mark.parametrize("kind", KINDS)
def test_members_come_in_name_order_without_hidden_ones(tmp_path, kind):
    files = {"./s/b": b"2", "猫 1": b"3", "__MACOSX/s/b": b"", "s/._b": b"", ".git/c": b"", "s/a": b"1"}
    path = pack(tmp_path / kind, files)
    assert list(contents(path).items()) == [("s/a", b"1"), ("s/b", b"2"), ("猫 1", b"3")]
    assert list(tmp_path.iterdir()) == [Path(path)]


@pytest.mark.parametrize(("window", "passes"), [(1 << 30, 1), (500_000, 4)])
def test_a_shuffled_tar_gz_is_inflated_once_a_window(tmp_path, monkeypatch, window, passes):
    files = {f"{index:02}": bytes([index]) * 50_000 for index in np.random.default_rng(0).permutation(40)}
    opened = open_archive(pack(tmp_path / "d.tar.gz", files))
    restarts = []
    rewind = gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: restarts.append(rewind(self)))
    monkeypatch.setattr(archive, "WINDOW_BYTES", window)
    assert list(opened.read(opened.names)) == [files[name] for name in sorted(files)]
    assert passes - 1 <= len(restarts) <= passes


def test_a_tar_that_ends_in_an_npz_is_not_taken_for_a_zip(tmp_path):
    assert list(contents(pack(tmp_path / "d.tar", {"0.npz": npz(x=np.ones(2))}))) == ["0.npz"]


@pytest.mark.parametrize("stored", ["图1".encode(), "图片".encode("gbk")])
def test_a_zip_keeps_the_bytes_of_names_whose_encoding_it_does_not_state(tmp_path, stored):
    entry = zipfile.ZipInfo("dir\\NAME.png")
    entry.create_system = 0
    path = Path(pack(tmp_path / "d.zip", {"dir\\": b"", entry: b"1"}))
    path.write_bytes(path.read_bytes().replace(b"NAME", stored))
    assert list(map(os.fsencode, contents(path))) == [b"dir/" + stored + b".png"]


def test_links_in_a_tar_are_followed_only_inside_it(tmp_path, heard):
    path = pack(tmp_path / "d.tar", {"s/a": b"1"})
    with tarfile.open(path, "a") as file:
        for name, kind, target in [
            ("hard", tarfile.LNKTYPE, "s/a"),
            ("s/soft", tarfile.SYMTYPE, "a"),
            ("out", tarfile.SYMTYPE, "../d.tar"),
        ]:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            file.addfile(entry)
    assert contents(path) == {"hard": b"1", "s/a": b"1", "s/soft": b"1"}
    assert "such as out" in heard.warnings[0]


def test_a_folder_of_links_is_read_once_and_a_broken_link_is_named(tmp_path):
    pack(tmp_path / "real", {"a": b"1"})
    folder = Path(pack(tmp_path / "d", {}))
    (folder / "cat").symlink_to(tmp_path / "real")
    (folder / "loop").symlink_to(folder)
    assert contents(folder) == {"cat/a": b"1"}
    (folder / "gone.png").symlink_to(tmp_path / "nowhere")
    with pytest.raises(UserError, match=r"gone\.png"):
        contents(folder)


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_archive_is_refused(tmp_path, kind):
    with pytest.raises(UserError, match="it is empty"):
        calibration(pack(tmp_path / kind, {}), spec(1))


def test_what_is_not_a_local_archive_is_refused(tmp_path):
    (tmp_path / "page.tar").write_text("<html>")
    for location, message in [
        ("s3://bucket/d.tar", "remote path"),
        (tmp_path / "missing.tar", "does not exist"),
        (tmp_path / "page.tar", "not a folder, nor"),
    ]:
        with pytest.raises(UserError, match=message):
            open_archive(str(location))


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_an_archive_cut_anywhere_is_never_read_as_a_shorter_one(tmp_path, kind):
    path = Path(pack(tmp_path / kind, {f"{index}.npy": npy([index], "f4") for index in range(4)}))
    whole = path.read_bytes()[:4096]  # without a plain tar's closing zeros
    for length in range(0, len(whole) - 8, 128 if kind == "d.tar" else 7):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=kind):
            contents(path)


def test_a_damaged_tar_header_does_not_hide_the_later_members(tmp_path):
    path = Path(pack(tmp_path / "d.tar", {"first": b"1", "second": b"2"}))
    path.write_bytes(path.read_bytes().replace(b"second", b"secxnd"))
    with pytest.raises(UserError, match="damaged after first"):
        contents(path)


@pytest.mark.parametrize("kind", KINDS)
def test_an_oversized_member_is_refused(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(archive, "MAX_MEMBER_BYTES", 1 << 20)
    with pytest.raises(UserError, match=r"big\.npy.*limit is 1 MiB"):
        contents(pack(tmp_path / kind, {"big.npy": bytes(1 + (1 << 20))}))


def test_too_many_members_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEMBERS", 2)
    with pytest.raises(UserError, match="more than 2 files"):
        contents(pack(tmp_path / "d.tar", dict.fromkeys("abc", b"")))
