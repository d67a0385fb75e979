import os

import matplotlib.pyplot as plt
import pytest

from hdline.cli.main import main


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in a scratch folder, and gives its exit status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", dict(os.environ))

    def run(*arguments):
        return main(list(map(str, arguments))), *capsys.readouterr()

    yield run
    plt.close("all")
