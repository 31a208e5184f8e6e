"""Loading `transformers` classes. Cached files cause no network access, and no remote code runs."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from fsodbench.errors import StudyError
from fsodbench.methods.seeding import seed_global_rng


def import_transformers() -> Any:
    """The `transformers` module, which is imported on first use because that takes seconds."""
    return import_module("transformers")


def load_hub_model(class_name: str, source: str, **options: Any) -> Any:
    """A pretrained model of a `transformers` class such as "Sam2Model", in evaluation mode and float32.

    `source` is a repository on the Hub, with an optional `@REVISION`, or a directory that `save_pretrained`
    wrote. `options` go to `from_pretrained`.
    """
    # `use_kernels` defaults to true, which downloads compiled code.
    options = {"use_kernels": False, "dtype": "float32", "output_loading_info": True} | options
    # `from_pretrained` temporarily patches functions of torch and transformers, so no other thread may build
    # a model meanwhile. `build_model` holds the same lock.
    with seed_global_rng(0):
        model, loading_info = load_hub_object(class_name, source, **options)
    if missing_keys := sorted(loading_info["missing_keys"]):  # transformers leaves them random.
        raise StudyError(f"{source} lacks {len(missing_keys)} weights, such as {missing_keys[0]}.")
    return model


def load_hub_object(class_name: str, source: str, **options: Any) -> Any:
    """`transformers.CLASS_NAME.from_pretrained`, for a processor or a config. Arguments as for a model."""
    from_pretrained = getattr(import_transformers(), class_name).from_pretrained
    is_directory = Path(source).is_dir()
    location, _, revision = (source, "", "") if is_directory else source.partition("@")
    options = {"revision": revision or None, "trust_remote_code": False} | options
    try:
        if not is_directory:
            validate_repo_id(location)
        with _suppress_logging():
            return from_pretrained(location, local_files_only=True, **options)
    except HFValidationError:
        raise StudyError(f"{source!r} is neither a directory nor a repository such as OWNER/NAME.") from None
    except Exception as error:  # Each file format's parser has its own error types.
        if is_directory:
            raise StudyError(f"Cannot load {source} as {class_name} ({_format_error(error)}).") from error
    try:
        # `from_pretrained` retries an unresponsive host for minutes, so a request with a timeout goes first.
        with suppress(HfHubHTTPError):
            url = huggingface_hub.hf_hub_url(location, "config.json", revision=options["revision"])
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return from_pretrained(location, **options)
    except ValueError as error:  # The files arrived, but are not of this class.
        raise StudyError(f"Cannot load {source} as {class_name} ({_format_error(error)}).") from error
    except Exception as error:  # The HTTP client's own errors propagate, and their types vary by version.
        command = f"hf download {location}{f' --revision {revision}' * bool(revision)} --cache-dir weights"
        raise StudyError(
            f"Cannot download {source} from {constants.ENDPOINT} ({_format_error(error)}). On a machine with "
            f"a network, run `{command}`, then copy what is in `weights` to {constants.HF_HUB_CACHE} here."
        ) from error


def _format_error(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Every job loads its model again, so a progress bar and a load report would repeat."""
    logging = import_transformers().utils.logging
    verbosity, has_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bar:
            logging.enable_progress_bar()
