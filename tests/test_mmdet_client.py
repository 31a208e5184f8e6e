"""The subprocess protocol and its errors, with the real script and a stub of the mmdet package."""

import ast
import json
import sys

import numpy as np
import pytest
import torch
from checkout import ROOT
from PIL import Image

from fsodbench.errors import UserError
from fsodbench.mmdet_client import start_server


@pytest.fixture
def install_stub(tmp_path, monkeypatch):
    """Makes `mmdet` importable in a subprocess, with `body` as the body of `eval_map`."""

    def install_package(body="pass", on_import=""):
        (package := tmp_path / "stubs/mmdet").mkdir(parents=True)
        (package / "__init__.py").write_text(on_import)
        (package / "evaluation.py").write_text(f"import os, sys\ndef eval_map(**given):\n    {body}\n")
        monkeypatch.setenv("PYTHONPATH", str(package.parent))

    return install_package


def test_arrays_round_trip_despite_writes_to_stdout(install_stub, tmp_path, capfd):
    install_stub(
        "os.write(1, b'noise'); return 0, [{'ap': x, 'num_gts': x.sum()} for x in given['arrays']]",
        on_import="print('more noise')",
    )
    wrapper = tmp_path / "python with a banner"
    wrapper.write_text(f'#!/bin/sh\nprintf banner\nexec "{sys.executable}" "$@"\n')
    wrapper.chmod(0o755)
    pixels = np.random.default_rng(0).integers(256, size=(600, 400, 3), dtype=np.uint8)
    arrays = [pixels[..., ::-1], np.zeros((0, 4), np.float32), np.arange(6.0).reshape(2, 3).T]
    with start_server(wrapper) as server:
        for _ in range(2):
            for reply, array in zip(server.call_method("eval_map", arrays=arrays), arrays, strict=True):
                np.testing.assert_array_equal(reply["ap"], array, strict=True)
                assert reply["num_gts"] == array.sum()
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("raise KeyError('bboxes')", r"MMDetection failed in .*KeyError: 'bboxes'"),
        ("import mmcv._ext", "need an mmcv compiled"),
        (
            "print('final message', flush=True); os._exit(3)",
            r"during eval_map, with exit status 3.\n  final message",
        ),
        ("os.kill(os.getpid(), 9)", "during eval_map, with signal 9"),
    ],
)
def test_server_exception_or_crash_is_a_user_error(install_stub, body, expected):
    install_stub(body)
    with pytest.raises(UserError, match=expected), start_server(None) as server:
        server.call_method("eval_map")


@pytest.mark.parametrize("command", ["predict", "profile"])
@pytest.mark.parametrize(
    ("python", "expected"),
    [
        ("no-such-python", "Cannot run no-such-python: No such file"),
        ("./true", "Cannot run ./true"),
        (ROOT, f"Cannot run {ROOT}"),
        ("true", "true cannot import MMDetection (exit status 0)"),
        (sys.executable, "No module named 'mmdet'"),
    ],
)
def test_invalid_interpreter_is_a_user_error(run_cli, tmp_path, command, python, expected):
    (config := tmp_path / "config.py").touch()
    torch.save({}, checkpoint := tmp_path / "model.pth")
    Image.new("RGB", (32, 32)).save(image := tmp_path / "image.png")
    options = ["--python", python, *["-o", tmp_path / "detections.json"] * (command == "predict")]
    status, output, errors = run_cli("mmdet", command, config, checkpoint, image, *options)
    assert (status, output) == (2, "")
    assert expected in errors and "Give --python" in errors and "Traceback" not in errors


def test_score_cross_checks_under_the_given_interpreter(run_cli, install_stub, tmp_path):
    box = {"image_id": 1, "category_id": 1, "bbox": [10, 10, 20, 20]}
    truth = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 64, "height": 64}],
        "categories": [{"id": 1, "name": "cat"}],
        "annotations": [box | {"id": 1}],
    }
    files = tmp_path / "truth.json", tmp_path / "detections.json"
    files[0].write_text(json.dumps(truth))
    files[1].write_text(json.dumps([box | {"score": 0.9}]))
    install_stub("return 0, [{'ap': 0.25, 'num_gts': len(given['annotations'][0]['bboxes'])}]")
    command = ["score", *files, "--cross-check", "--json", "--python"]
    check = json.loads(run_cli(*command, sys.executable, "--rule", "voc")[1])["cross_check"]
    assert (check["peer"], check["ap50"], check["max_difference"]) == ("mmdet", 0.25, 0.75)
    assert "Cannot run no-such-python" in run_cli(*command, "no-such-python", "--rule", "voc")[2]
    assert "--python requires" in run_cli(*command, sys.executable)[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("fsodbench/standalone/*.py")), ids=lambda path: path.name)
def test_standalone_modules_parse_on_python_38_and_do_not_import_fsodbench(path):
    nodes = list(ast.walk(ast.parse(path.read_bytes(), feature_version=(3, 8))))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert not [name for name in modules if name.startswith(("fsodbench", "."))]
