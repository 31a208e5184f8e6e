"""A plug-in's results are keyed by the code that ran, local imports included."""

import importlib
import os
import py_compile
import sys

import pytest
from method_cases import isolate_registry
from tiny import write_study

from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.execution import workers
from fsodbench.bench.planning.request import Request, resolve_study
from fsodbench.errors import StudyError
from fsodbench.methods import registry
from fsodbench.methods.plugins.source_files import compute_code_digest
from fsodbench.methods.registry import find_part, get_revision, load_plugin, restore_plugins

PLUGIN = """
from fsodbench.methods.registry import Method, find_part, register, register_method
{top_level}

@register("fusion", "mine")
class Mine(find_part("fusion", "product")):
    @staticmethod
    def get_gain():
        {function_level}
        return GAIN

register_method(Method("mine", detector="rcnn", fusion="mine"))
"""
# The import statement, whether it is inside a function, and the file that defines GAIN.
IMPORTS = {
    "sibling": ("from gains import GAIN", False, "gains.py"),
    "function": ("from gains import GAIN", True, "gains.py"),
    "transitive": ("from forwarder import GAIN", True, "gains.py"),
    "package": ("from toolbox import GAIN", False, "toolbox/values.py"),
    "submodule": ("from toolbox import extra; GAIN = extra.GAIN", True, "toolbox/extra.py"),
    "namespace": ("from spaces.inner.values import GAIN", True, "spaces/inner/values.py"),
    "literal": ("import importlib; GAIN = importlib.import_module('gains').GAIN", True, "gains.py"),
    "sys_path": (
        "import sys; sys.path.insert(0, __file__[:-7] + 'lib'); from external import GAIN",
        False,
        "lib/external.py",
    ),
}
SOURCES = {path: "GAIN = 1\n" for _, _, path in IMPORTS.values()} | {
    "forwarder.py": "from gains import GAIN\n",
    "toolbox/__init__.py": "from .values import GAIN\n",
    "unrelated.py": "GAIN = 1\n",
}


@pytest.fixture(autouse=True)
def directory(tmp_path):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    write_study(tmp_path / "study.toml", methods=["mine"])
    with isolate_registry():
        yield tmp_path


def write_plugin(path, statement="from gains import GAIN", is_in_function=False):
    top_level, function_level = ("", statement) if is_in_function else (statement, "")
    path.write_text(PLUGIN.format(top_level=top_level, function_level=function_level))
    return path


def edit_gain(path):
    """Keeps the size and the modification time, so that an existing .pyc file remains valid."""
    status = path.stat()
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    path.write_text(path.read_text().replace("GAIN = 1", "GAIN = 2"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def resolve_plugin_study(directory, *plugins):
    resolved = resolve_study(Request(study=directory / "study.toml", plugins=plugins, device="cpu"))
    get_key(resolved)  # Keys are computed on first use, which in `plan_study` follows at once.
    return resolved


def get_key(resolved):
    return resolved.variants["mine"].compute_keys(shots=2, has_base_classes=True)


def get_gain():
    return find_part("fusion", "mine").get_gain()


@pytest.mark.parametrize("form", IMPORTS)
def test_key_and_code_change_together(directory, form):
    statement, is_in_function, edited_file = IMPORTS[form]
    plugin = write_plugin(directory / "mine.py", statement, is_in_function)
    first = resolve_plugin_study(directory, plugin)
    edit_gain(directory / edited_file)
    assert get_gain() == 1
    second = resolve_plugin_study(directory, plugin)
    assert get_gain() == 2 and get_key(second) != get_key(first)
    for resolved, expected in ((first, 1), (second, 2)):
        restore_plugins(resolved.plugins)
        assert get_gain() == expected


def test_comments_locations_and_unrelated_files_do_not_change_the_key(directory):
    with isolate_registry():
        expected = get_key(resolve_plugin_study(directory, plugin := write_plugin(directory / "mine.py")))
    (directory / "renamed.py").write_text('"""A docstring."""\n# A comment.\n' + plugin.read_text())
    (directory / "gains.py").write_text("GAIN=(\n  1\n)  # One.\n")
    edit_gain(directory / "unrelated.py")
    assert get_key(resolve_plugin_study(directory, directory / "renamed.py")) == expected


def test_digest_is_the_same_on_every_python_version():
    source = b"import a\ndef f[T](x, *, y=None):\n    return f'{x!r:>{y}} z' 'w', {**x, 0: u''}, 1.0, ...\n"
    assert compute_code_digest(source)[:16] == "68ca41cb9cd8dfe7"  # Computed on 3.12 and 3.15.
    variants = [source.replace(b"1.0", value) for value in (b"1.0", b"1", b"True", b"0", b"None", b"'1'")]
    assert len(set(map(compute_code_digest, variants))) == len(variants)


def test_worker_runs_the_planned_code_after_an_edit(directory):
    plugin = write_plugin(directory / "mine.py", is_in_function=True)
    resolved = resolve_plugin_study(directory, plugin)
    edit_gain(directory / "gains.py")
    plugin.write_text(plugin.read_text().replace("return GAIN", "return -GAIN"))
    config = workers.WorkerConfig((Runtime("cpu", "fp32"),), 1, is_inline=False)
    with workers.start_workers(config, resolved.plugins) as pool:
        pool.submit_call("gain", _GainCall())
        assert list(pool.collect_results(timeout=120)) == [("gain", 1)]


class _GainCall:
    """Unpickles as a call of `get_gain`, since a worker cannot import this test module."""

    def __reduce__(self):
        registry_module = "__import__('sys').modules['fsodbench.methods.registry']"
        return eval, (f"lambda runtime: {registry_module}.find_part('fusion', 'mine').get_gain()",)


@pytest.mark.parametrize("form", ["sibling", "transitive"])
def test_module_imported_before_the_plugin_is_reloaded(directory, form):
    sys.path.append(str(directory))
    importlib.import_module("gains")
    edit_gain(directory / "gains.py")
    load_plugin(write_plugin(directory / "mine.py", *IMPORTS[form][:2]))
    assert get_gain() == 2
    del sys.modules["gains"]


def test_dynamic_import_is_keyed_and_rejected_after_an_edit(directory):
    statement = "import runpy; GAIN = runpy.run_path(__file__[:-7] + 'gains.py')['GAIN']"
    first = resolve_plugin_study(directory, plugin := write_plugin(directory / "mine.py", statement))
    edit_gain(directory / "gains.py")
    with pytest.raises(StudyError, match=r"gains\.py was modified after the study was planned"):
        restore_plugins(first.plugins)
    assert get_key(resolve_plugin_study(directory, plugin)) != get_key(first) and get_gain() == 2


def test_editable_entry_point_package_is_reloaded(directory):
    write_plugin(directory / "toolbox/method.py", "from .extra import GAIN", is_in_function=True)
    (record := directory / "toolbox-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: toolbox\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text("[fsodbench.methods]\nmine = toolbox.method\n")
    with isolate_registry(extra_path=directory):
        first = resolve_plugin_study(directory)
        assert get_gain() == 1
        edit_gain(directory / "toolbox/extra.py")
        assert get_key(resolve_plugin_study(directory)) != get_key(first) and get_gain() == 2


def test_installed_libraries_are_not_part_of_the_key(directory):
    (record := directory / "gains-1.0.dist-info").mkdir()
    (record / "RECORD").write_text("gains.py,,\n")
    plugin = write_plugin(directory / "mine.py", "import yaml; from gains import GAIN")
    assert [source.path for source in resolve_plugin_study(directory, plugin).plugins.sources.values()] == [
        plugin
    ]
    del sys.modules["gains"]


def test_caller_imported_part_is_rejected_after_an_edit(directory):
    write_plugin(directory / "mine.py")
    sys.path.append(str(directory))
    importlib.import_module("mine")
    expected = get_revision(find_part("fusion", "mine"))
    resolve_plugin_study(directory)
    edit_gain(directory / "gains.py")
    with pytest.raises(StudyError, match=r"gains\.py was modified .* restart Python"):
        resolve_plugin_study(directory)
    assert get_revision(find_part("fusion", "mine")) == expected


def test_part_imported_from_stale_bytecode_is_rejected(directory):
    write_plugin(directory / "mine.py")
    edit_gain(directory / "gains.py")
    sys.path.append(str(directory))
    with pytest.raises(StudyError, match=r"gains was imported from an outdated \.pyc file"):
        importlib.import_module("mine")


def test_plugin_reloads_after_a_syntax_error_is_fixed(directory):
    load_plugin(plugin := write_plugin(directory / "mine.py"))
    (directory / "gains.py").write_text("GAIN = (")
    with pytest.raises(StudyError, match="SyntaxError"):
        load_plugin(plugin)
    assert "mine" not in registry.get_methods()
    (directory / "gains.py").write_text("GAIN = 3")
    load_plugin(plugin)
    assert get_gain() == 3


def test_conflicting_sibling_module_names_are_rejected(directory):
    load_plugin(write_plugin(directory / "mine.py"))
    (directory / "lib/gains.py").write_text("GAIN = 5")
    (other := directory / "lib/other.py").write_text("import gains")
    with pytest.raises(StudyError, match="imports 'gains', which is already loaded"):
        load_plugin(other)
