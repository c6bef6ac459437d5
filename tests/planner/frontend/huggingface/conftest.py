import json

import pytest


@pytest.fixture
def folder_with(tmp_path):
    """A function that writes a config into a folder, and returns the folder."""

    def write(config):
        (tmp_path / "config.json").write_text(json.dumps(config), "utf-8")
        return tmp_path

    return write
