import hashlib
import io
import json
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from miniatures import write_miniature, write_test_file

from fsodbench.data import fetch
from fsodbench.data.datasets import open_dataset
from fsodbench.data.fetch import Archive, fetch_dataset
from fsodbench.errors import DataError


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.requests.append((self.path, start))
        if self.path not in self.server.files:
            self.send_error(404)
            return
        self.send_response(206 if start else 200)
        self.end_headers()
        self.wfile.write(self.server.files[self.path][start : self.server.truncate_at])

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """A loopback server. `ARCHIVES` is emptied, so no test can reach the real URLs."""
    monkeypatch.setattr(fetch, "ARCHIVES", {})
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.files = {}
        http_server.requests = []
        http_server.truncate_at = None
        http_server.url = f"http://127.0.0.1:{http_server.server_port}"
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield http_server
        http_server.shutdown()


def register_archive(server, dataset, name, content):
    server.files[f"/{name}"] = content
    archive = Archive(f"{server.url}/{name}", len(content), hashlib.sha256(content).hexdigest())
    fetch.ARCHIVES[dataset] = (*fetch.ARCHIVES.get(dataset, ()), archive)


def make_zip(files):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
    return content.getvalue()


def test_archives_are_downloaded_once_and_merged(run_cli, server, tmp_path):
    source = write_miniature("voc", tmp_path / "source", objects_per_class=2)
    for year in ("VOC2007", "VOC2012"):
        tar = shutil.make_archive(tmp_path / year, "tar", source, f"VOCdevkit/{year}")
        register_archive(server, "voc", f"{year}.tar", Path(tar).read_bytes())
    for _ in range(2):
        status, out, _ = run_cli("data", "fetch", "voc", "--out", tmp_path / "voc", "--json")
        assert (status, json.loads(out)["folder"]) == (0, str(tmp_path / "voc"))
    assert len(server.requests) == 2
    assert len(open_dataset(tmp_path / "voc").train.images) == 4


def test_interrupted_download_resumes(server, tmp_path):
    register_archive(server, "coco", "a.zip", make_zip({"val/a.txt": "new", "val/b.txt": "new"}))
    write_test_file(tmp_path / "val/b.txt", "existing")
    server.truncate_at = 50
    with pytest.raises(DataError, match="again to resume"):
        fetch_dataset("coco", tmp_path)
    server.truncate_at = None
    fetch_dataset("coco", tmp_path)
    assert server.requests == [("/a.zip", 0), ("/a.zip", 50)]
    assert [file.read_text() for file in sorted((tmp_path / "val").iterdir())] == ["new", "existing"]


def test_checksum_mismatch_extracts_nothing_and_mirror_is_used(server, tmp_path):
    register_archive(server, "coco", "a.zip", valid_archive := make_zip({"a.txt": "valid"}))
    server.files = {"/a.zip": make_zip({"a.txt": "corrupt"}), "/mirror/a.zip": valid_archive}
    with pytest.raises(DataError, match="checksum"):
        fetch_dataset("coco", tmp_path)
    with pytest.raises(DataError, match="404"):
        fetch_dataset("coco", tmp_path, mirror=f"{server.url}/absent")
    assert not (tmp_path / "a.txt").exists()
    assert (fetch_dataset("coco", tmp_path, mirror=f"{server.url}/mirror/") / "a.txt").read_text() == "valid"


def test_existing_archive_is_used_and_preserved(server, tmp_path):
    register_archive(server, "coco", "a.zip", content := make_zip({"a.txt": "text"}))
    archive = write_test_file(tmp_path / "a.zip", content)
    fetch_dataset("coco", tmp_path)
    assert (tmp_path / "a.txt").exists() and archive.exists() and not server.requests


@pytest.mark.parametrize("name", ["../../../up.txt", "..\\..\\..\\up.txt", "{}/up.txt"])
def test_member_path_outside_destination_is_rejected(server, tmp_path, name):
    register_archive(server, "coco", "a.zip", make_zip({name.format(tmp_path): "text"}))
    with pytest.raises(DataError, match="a path outside"):
        fetch_dataset("coco", tmp_path / "coco")
    assert not list(tmp_path.rglob("*up.txt"))


@pytest.mark.parametrize("name", ["dota", "dior", "nwpu"])
def test_manual_download_error_gives_the_url(run_cli, tmp_path, name):
    status, _, error = run_cli("data", "fetch", name, "--out", tmp_path / name)
    assert status == 2 and "https://" in error and not (tmp_path / name).exists()
