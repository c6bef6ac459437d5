"""Fixtures that run the command line."""

import json

import pytest

from planner.cli import main


@pytest.fixture
def meshplan(capsys, monkeypatch, tmp_path):
    """Runs a command line in an empty folder. Gives the exit status, standard output and standard error."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def as_json(meshplan):
    def run(line):
        status, out, err = meshplan(f"{line} --json")
        assert status == 0, err
        return json.loads(out)

    return run
