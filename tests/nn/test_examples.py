import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def last_numbers(capsys):
    """Runs an example, and gives the number that ends each of its last lines."""

    def run(name, lines=1):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines()[-lines:]]

    return run


def test_custom_epilogue(last_numbers):
    assert last_numbers("custom_epilogue.py")[0] <= 2**-8


def test_kmeans(last_numbers):
    assert last_numbers("kmeans.py")[0] > 0.99


@pytest.mark.downloads
def test_fine_tune(last_numbers):
    losses = last_numbers("fine_tune.py", 5)
    assert losses[-1] < 0.7 * losses[0]
