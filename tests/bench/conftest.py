import shutil
from functools import partial

import pytest

from fsodbench.bench.planning.request import Request
from fsodbench.data.scenes import write_scenes


@pytest.fixture(scope="session")
def scene_data(tmp_path_factory):
    """A small dataset that no test may modify."""
    directory = tmp_path_factory.mktemp("scenes")
    write_scenes(directory, train_images=24, test_images=4)
    return directory


@pytest.fixture
def mutable_data(scene_data, tmp_path):
    """A copy of `scene_data` that a test may modify."""
    return shutil.copytree(scene_data, tmp_path / "data")


@pytest.fixture
def force_scores_only(monkeypatch):
    """Commands plan with `scores_only=True`, for which the command line has no option."""
    monkeypatch.setattr("fsodbench.bench.planning.plan.Request", partial(Request, scores_only=True))


@pytest.fixture
def skip_profiling(force_scores_only, monkeypatch, tmp_path):
    """Commands run in `tmp_path` and skip cost, attention and the report, which take seconds."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsodbench.cli.studies.write_report", lambda directory: directory / "index.html")
