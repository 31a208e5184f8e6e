"""Pretrained weight downloads. Cached weights cause no network access, and every request has a timeout."""

import socket
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import huggingface_hub
import timm
from huggingface_hub import constants
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError
from timm.models._hub import download_cached_file, get_cache_dir

from fsodbench.errors import StudyError

SOCKET_TIMEOUT_SECONDS = 30.0


@contextmanager
def handle_url_download(url: str, directory: object) -> Iterator[None]:
    """Wrap a `torch.hub` download into `directory`, which has no timeout and logs to standard output."""
    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(SOCKET_TIMEOUT_SECONDS)
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:  # Also HTTPException, and RuntimeError for a wrong checksum.
        raise StudyError(f"Cannot download {url} ({error}). Put that file in {directory}.") from error
    finally:
        socket.setdefaulttimeout(previous_timeout)


def fetch_timm_weights(names: Sequence[str]) -> list[str]:
    """The paths of the weights of timm models, which are downloaded unless they are cached."""
    configs = [_get_pretrained_config(name) for name in names]
    paths = []
    for name, config in zip(names, configs, strict=True):
        if not config.hf_hub_id:
            with handle_url_download(config.url, get_cache_dir()):
                paths.append(download_cached_file(config.url, check_hash=False))
            continue
        try:
            paths.append(_find_cached_file(config) or _download_hub_file(config))
        except Exception as error:  # The HTTP client's own errors propagate, and their types vary by version.
            # Every missing model is named, so that one transfer is enough.
            commands = [
                f"`hf download {_get_repository(x)[0]} {_list_filenames(x)[0]} --cache-dir weights`"
                for x in configs
                if x.hf_hub_id and not _find_cached_file(x)
            ]
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            raise StudyError(
                f"Cannot download the weights of {name} from {constants.ENDPOINT}/{config.hf_hub_id} "
                f"({reason}). On a machine with a network, run {' and '.join(commands)}, then copy what is "
                f"in `weights` to {constants.HF_HUB_CACHE} here."
            ) from error
    return paths


def _get_pretrained_config(name: str) -> Any:
    try:
        config = timm.models.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise StudyError(f"timm has no weights for {name}: {error}") from error
    if config is None or not (config.hf_hub_id or config.url):
        raise StudyError(
            f'timm has no pretrained weights for {name}; set `backbone.weights` to a file or "random".'
        )
    return config


def _get_repository(config: Any) -> tuple[str, str | None]:
    repository, _, revision = config.hf_hub_id.partition("@")
    return repository, revision or None


def _list_filenames(config: Any) -> list[str]:
    """The files that timm would try, in its order: safetensors first."""
    filename: str = config.hf_hub_filename or "pytorch_model.bin"
    if not filename.endswith(".bin"):
        return [filename]
    stem = filename.removesuffix(".bin")
    if stem in ("pytorch_model", "open_clip_pytorch_model"):
        stem = stem.replace("pytorch_", "")
    return [f"{stem}.safetensors", filename]


def _find_cached_file(config: Any) -> str | None:
    repository, revision = _get_repository(config)
    paths = (
        huggingface_hub.try_to_load_from_cache(repository, filename, revision=revision)
        for filename in _list_filenames(config)
    )
    return next((path for path in paths if isinstance(path, str)), None)


def _download_hub_file(config: Any) -> str:
    repository, revision = _get_repository(config)
    *preferred, fallback = _list_filenames(config)
    # `hf_hub_download` retries an unresponsive host for minutes, so a request with a timeout goes first.
    # An HTTP error status shows that the host responds, and is left to `hf_hub_download`.
    with suppress(HfHubHTTPError):
        url = huggingface_hub.hf_hub_url(repository, fallback, revision=revision)
        huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    for filename in preferred:
        with suppress(EntryNotFoundError):
            return huggingface_hub.hf_hub_download(repository, filename, revision=revision)
    return huggingface_hub.hf_hub_download(repository, fallback, revision=revision)
