"""Downloading VOC and COCO from their official hosts, verified by checksum."""

import hashlib
import http.client
import shutil
import tarfile
import urllib.request
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath
from typing import IO, NamedTuple

from filelock import FileLock

from fsodbench.data.catalog import DATASETS
from fsodbench.errors import DataError, format_unknown_name


class Archive(NamedTuple):
    url: str
    size_bytes: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO_URL = "http://images.cocodataset.org"
# Sizes and checksums are those that TensorFlow Datasets records for the same archives.
ARCHIVES = {
    "voc": (
        Archive(
            f"{_VOC_URL}/voc2007/VOCtrainval_06-Nov-2007.tar",
            460_032_000,
            "7d8cd951101b0957ddfd7a530bdc8a94f06121cfc1e511bb5937e973020c7508",
        ),
        Archive(
            f"{_VOC_URL}/voc2007/VOCtest_06-Nov-2007.tar",
            451_020_800,
            "6836888e2e01dca84577a849d339fa4f73e1e4f135d312430c4856b5609b4892",
        ),
        Archive(
            f"{_VOC_URL}/voc2012/VOCtrainval_11-May-2012.tar",
            1_999_639_040,
            "e14f763270cf193d0b5f74b169f44157a4b0c6efa708f4dd0ff78ee691763bcb",
        ),
    ),
    "coco": (
        Archive(
            f"{_COCO_URL}/annotations/annotations_trainval2017.zip",
            252_907_541,
            "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
        ),
        Archive(
            f"{_COCO_URL}/zips/val2017.zip",
            815_585_330,
            "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05",
        ),
        Archive(
            f"{_COCO_URL}/zips/train2017.zip",
            19_336_861_798,
            "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
        ),
    ),
}
MANUAL_DOWNLOADS = {
    "dota": "Get the train and val images and the v1.5 labels from https://captain-whu.github.io/DOTA/",
    "dior": "Get the images, Annotations and ImageSets from https://gcheng-nwpu.github.io/",
    "nwpu": "Get NWPU VHR-10 from https://gcheng-nwpu.github.io/",
}

DownloadCallback = Callable[[str, int, int], None]  # Archive name, received bytes, total bytes.


def fetch_dataset(
    name: str, folder: Path, *, mirror: str | None = None, progress: DownloadCallback | None = None
) -> Path:
    """Download and extract a dataset's missing archives into the directory `folder`, and return it.

    An interrupted download resumes. An archive already in `folder` is used instead of a download. `mirror`
    is a base URL that serves the same archives. Existing files in `folder` are never replaced.
    """
    folder = Path(folder)
    if name not in DATASETS:
        raise DataError(format_unknown_name("dataset", name, DATASETS))
    if name in MANUAL_DOWNLOADS:
        raise DataError(
            f"{name} has no direct download. {MANUAL_DOWNLOADS[name]} and extract it into {folder}."
        )
    if mirror and not mirror.startswith(("http://", "https://")):
        raise DataError(f"`mirror` must start with http:// or https://, got {mirror!r}.")
    work_directory = folder / ".fetch"
    work_directory.mkdir(parents=True, exist_ok=True)
    with FileLock(work_directory / "lock"):
        missing = [archive for archive in ARCHIVES[name] if not (work_directory / archive.sha256).exists()]
        sizes = [archive.size_bytes for archive in missing]
        downloaded_bytes = sum(
            path.stat().st_size for archive in missing if (path := work_directory / archive.name).exists()
        )
        required_bytes = sum(sizes) + max(sizes, default=0) - downloaded_bytes
        free_bytes = shutil.disk_usage(work_directory).free
        if required_bytes > free_bytes:
            raise DataError(
                f"{name} needs {required_bytes / 2**30:.1f} GiB in {folder}; "
                f"{free_bytes / 2**30:.1f} GiB are free."
            )
        for archive in missing:
            archive_path = folder / archive.name
            if not archive_path.exists():
                archive_path = work_directory / archive.name
                _download_archive(
                    f"{mirror.rstrip('/')}/{archive.name}" if mirror else archive.url,
                    archive,
                    archive_path,
                    progress,
                )
            with archive_path.open("rb") as content:
                if hashlib.file_digest(content, "sha256").hexdigest() != archive.sha256:
                    (work_directory / archive.name).unlink(missing_ok=True)
                    raise DataError(
                        f"{archive_path} does not match its checksum and was not extracted; fetch it again."
                    )
            _extract_archive(archive_path, work_directory / "unpacked", folder)
            (work_directory / archive.sha256).touch()
            (work_directory / archive.name).unlink(missing_ok=True)
    return folder


def _download_archive(
    url: str, archive: Archive, archive_path: Path, progress: DownloadCallback | None
) -> None:
    received_bytes = archive_path.stat().st_size if archive_path.exists() else 0
    if received_bytes >= archive.size_bytes:
        return
    request = urllib.request.Request(
        url, headers={"Range": f"bytes={received_bytes}-"} if received_bytes else {}
    )
    hint = (
        f"Run the command again to resume, pass --mirror, or put the archive in {archive_path.parent.parent}."
    )
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            received_bytes = received_bytes if response.status == http.HTTPStatus.PARTIAL_CONTENT else 0
            with archive_path.open("ab" if received_bytes else "wb") as output:
                while received_bytes <= archive.size_bytes and (block := response.read(2**20)):
                    received_bytes += output.write(block)
                    if progress:
                        progress(archive.name, received_bytes, archive.size_bytes)
    except (OSError, http.client.HTTPException) as error:
        raise DataError(f"Downloading {url} failed: {error}. {hint}") from None
    if received_bytes < archive.size_bytes:
        raise DataError(f"{url} ended after {received_bytes:,} of {archive.size_bytes:,} bytes. {hint}")


def _extract_archive(archive_path: Path, staging_directory: Path, destination: Path) -> None:
    """Extract to `staging_directory` and then move, so that `destination` never has a partial file."""
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()
    for name, content in _iter_archive_files(archive_path):
        member = PureWindowsPath(name)  # Parses both path separators and drive letters.
        if member.anchor or ".." in member.parts:
            raise DataError(
                f"{archive_path.name} has the member {name!r}, a path outside {destination}; not extracted."
            )
        target = staging_directory.joinpath(*member.parts)
        target.parent.mkdir(parents=True, exist_ok=True)
        with content, target.open("wb") as output:
            shutil.copyfileobj(content, output)
    _merge_directories(staging_directory, destination)
    shutil.rmtree(staging_directory)


def _iter_archive_files(archive_path: Path) -> Iterator[tuple[str, IO[bytes]]]:
    """The names and contents of an archive's regular files. Links and devices are skipped."""
    if archive_path.suffix == ".zip":
        with zipfile.ZipFile(archive_path) as zip_file:
            yield from (
                (item.filename, zip_file.open(item)) for item in zip_file.infolist() if not item.is_dir()
            )
    else:
        with tarfile.open(archive_path) as tar:
            for member in tar:
                if member.isfile() and (content := tar.extractfile(member)):
                    yield member.name, content


def _merge_directories(source: Path, destination: Path) -> None:
    for child in list(source.iterdir()):
        target = destination / child.name
        if child.is_dir() and target.is_dir():
            _merge_directories(child, target)
        elif not target.exists():
            shutil.move(child, target)
