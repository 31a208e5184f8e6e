import os
import shutil
from pathlib import Path

import pytest
from checkout import ROOT


@pytest.fixture(scope="session")
def get_shared_path():
    """Resolve a path under the directory of real data and golden outputs, or skip the test."""

    def resolve_path(relative_path):
        path = Path(os.environ.get("FSODBENCH_SHARED", ROOT.parent / "shared")) / relative_path
        if not path.exists():
            pytest.skip(f"{relative_path} is not under FSODBENCH_SHARED")
        return path

    return resolve_path


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Every test gets an empty store."""
    path = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("FSODBENCH_HOME", str(path))
    return path


@pytest.fixture(autouse=True)
def is_contended(monkeypatch):
    """Timings ignore the load of other tests, and never wait. Returns the real check for contention."""
    from fsodbench.bench.profiling import contention

    original = contention._is_contended
    monkeypatch.setenv("FSODBENCH_IDLE_SECONDS", "0")
    monkeypatch.setattr(contention, "_is_contended", lambda start, end: False)
    return original


@pytest.fixture
def run_cli(capsys, monkeypatch):
    """Run the command line in this process; returns the exit status, standard output and standard error."""
    from fsodbench.cli.app import main

    def run_command(*arguments):
        monkeypatch.setattr("sys.argv", ["fsodbench", *map(str, arguments)])
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture(scope="module")
def browser():
    """Headless Chromium from PATH. Without it, tests skip, or fail if FSODBENCH_REQUIRE_BROWSER is set."""
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    if path is None:
        abort_test = pytest.fail if os.environ.get("FSODBENCH_REQUIRE_BROWSER") else pytest.skip
        abort_test("chromium is not on PATH")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@pytest.fixture(params=[1280, 390], ids="{}px".format)
def page(browser, request):
    """An offline Playwright page at a desktop's and a phone's width. An uncaught exception fails the test."""
    context = browser.new_context(viewport={"width": request.param, "height": 800}, offline=True)
    page_errors = []
    context.on("weberror", lambda web_error: page_errors.append(web_error.error))
    yield context.new_page()
    context.close()
    assert not page_errors
