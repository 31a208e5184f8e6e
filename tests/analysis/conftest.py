"""A results directory with three methods and four seeds."""

import shutil

import pytest
from detection_cases import make_results

from fsodbench.analysis.compare import write_paired_differences
from fsodbench.analysis.storage.results import Results


@pytest.fixture(scope="session")
def template_results(tmp_path_factory):
    results = make_results(
        tmp_path_factory.mktemp("runs") / "toy", {"good": 0.9, "twin": 0.9, "poor": 0.3}, range(4)
    )
    write_paired_differences(results)
    return results


@pytest.fixture
def results(template_results, tmp_path):
    return Results(shutil.copytree(template_results.directory, tmp_path / "toy"))
