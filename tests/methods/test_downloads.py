"""Pretrained weights, cached or missing, behind loopback servers that reject or time out."""

import os
import socket
import threading
import time
from contextlib import suppress

import huggingface_hub
import pytest
import timm
import torch
from huggingface_hub import constants
from safetensors.torch import save_file

from fsodbench.errors import StudyError
from fsodbench.methods.backbones import caffe, downloads
from fsodbench.methods.backbones.trunk import Trunk
from fsodbench.methods.external.hub_models import load_hub_model

MODEL = "test_resnet.r160_in1k"


@pytest.fixture(params=["forbidden", "timeout", "disconnect"])
def proxy_requests(request, tmp_path, monkeypatch):
    """Sends every download to a loopback proxy, and yields the requests that it receives."""
    requests = []
    connections = []

    def serve_connections():
        with suppress(OSError):
            while True:
                connections.append(connection := server.accept()[0])
                requests.append(connection.recv(4096))
                if request.param == "forbidden":
                    connection.sendall(b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\n\r\n")
                if request.param != "timeout":
                    connection.close()

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=serve_connections, daemon=True).start()
        address = f"127.0.0.1:{server.getsockname()[1]}"
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("https_proxy", f"http://{address}")
        monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
        monkeypatch.setattr("urllib.request._opener", None)  # It holds the proxies of its first use.
        monkeypatch.setattr(caffe, "_BASE_URL", f"https://{address}/")
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, f"https://{address}")
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", f"https://{address}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        # Telemetry adds one request to the first download of a process.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
        monkeypatch.setattr(downloads, "SOCKET_TIMEOUT_SECONDS", 0.2)
        huggingface_hub.close_session()
        yield requests
        huggingface_hub.close_session()
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)
    for connection in connections:
        connection.close()


def create_snapshot(cache_directory, name):
    repository = cache_directory / f"models--timm--{name}"
    (snapshot := repository / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    return snapshot


@pytest.mark.parametrize("proxy_requests", ["forbidden"], indirect=True)
@pytest.mark.parametrize(
    ("name", "filename"),
    [
        (MODEL, "model.safetensors"),
        (MODEL, "pytorch_model.bin"),
        ("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "model.safetensors"),  # Its config has `custom_load`.
    ],
)
def test_cached_weights_load_without_any_request(proxy_requests, tmp_path, name, filename):
    expected = timm.create_model(name).state_dict()
    save = save_file if filename.endswith(".safetensors") else torch.save
    save(expected, create_snapshot(tmp_path / "hub", name) / filename)
    trunk = Trunk(name, (2,), "pretrained", 16)
    trunk.load_pretrained()
    first_weight = next(x for x in trunk.model.state_dict().values() if x.ndim == 4)
    torch.testing.assert_close(first_weight, next(x for x in expected.values() if x.ndim == 4))
    assert proxy_requests == []


@pytest.mark.parametrize("proxy_requests", ["forbidden"], indirect=True)
def test_corrupt_cached_weights_error_names_the_file(proxy_requests, tmp_path):
    (create_snapshot(tmp_path / "hub", MODEL) / "model.safetensors").write_text("<html>")
    with pytest.raises(StudyError, match=r"snapshots.*model\.safetensors"):
        Trunk(MODEL, (2,), "pretrained", 16).load_pretrained()


def test_failed_hub_download_raises_without_retries(proxy_requests, capfd):
    trunk = Trunk(MODEL, (2,), "pretrained", 16)
    start = time.monotonic()
    with pytest.raises(StudyError, match=f"Cannot download .* `hf download timm/{MODEL} model.safetensors"):
        trunk.load_pretrained()
    assert time.monotonic() - start < 10
    assert len(proxy_requests) == 1 and capfd.readouterr() == ("", "")


def test_failed_resnet_download_raises_with_the_destination(proxy_requests, capfd):
    with pytest.raises(StudyError, match=r"Cannot download .*resnet50_msra.* Put that file in .*checkpoints"):
        caffe.load_imagenet_weights(torch.nn.Identity(), 50, "pretrained")
    assert len(proxy_requests) == 1 and capfd.readouterr().out == ""
    assert socket.getdefaulttimeout() is None


def test_failed_transformers_download_names_the_command_that_fetches_it(proxy_requests):
    with pytest.raises(StudyError, match="`hf download owner/model --revision v1 --cache-dir weights`"):
        load_hub_model("AutoModelForObjectDetection", "owner/model@v1")
    assert len(proxy_requests) == 1
