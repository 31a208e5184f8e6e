import pytest
from method_cases import isolate_registry
from plugin_cases import run_methods


@pytest.fixture(scope="module", autouse=True)
def isolate_plugins():
    with isolate_registry():
        yield


@pytest.fixture(scope="module")
def run_module_study(tmp_path_factory):
    """Returns a function that runs a study in a store of its own, for a module-scoped fixture."""

    def run_study(methods, **options):
        directory = tmp_path_factory.mktemp("study")
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("FSODBENCH_HOME", str(directory / "home"))
            return run_methods(directory, methods, **options)

    return run_study
