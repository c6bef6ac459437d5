import os

import pytest

from mesh import InputError
from mesh.files import replace_file


def test_a_file_is_replaced_through_its_link_and_keeps_its_mode(tmp_path):
    target, link = tmp_path / "plan.pb", tmp_path / "latest.pb"
    replace_file(target, b"old", "plan file")
    target.chmod(0o640)
    link.symlink_to(target)
    replace_file(link, b"new", "plan file")
    assert (target.read_bytes(), target.stat().st_mode & 0o777, link.is_symlink()) == (b"new", 0o640, True)
    assert sorted(tmp_path.iterdir()) == [link, target]


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    target = tmp_path / "plan.pb"
    target.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="Cannot write the plan file .*No space left"):
        replace_file(target, b"new", "plan file")
    assert [(path, path.read_bytes()) for path in tmp_path.iterdir()] == [(target, b"old")]


@pytest.mark.parametrize("name", [".", "missing/plan.pb"])
def test_a_path_that_cannot_be_a_file_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="Cannot write the plan file"):
        replace_file(tmp_path / name, b"new", "plan file")


def test_a_pipe_is_written_to_and_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        replace_file(pipe, b"new", "plan file")
        assert (reader.read(), pipe.is_fifo()) == (b"new", True)
