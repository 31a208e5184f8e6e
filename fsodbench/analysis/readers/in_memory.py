"""COCO documents and results lists that are Python objects. They are read by the same code as files."""

import json
from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fsodbench.data.datasets import read_labels
from fsodbench.errors import DataError
from fsodbench.types import ImageSet

CocoDocument = Mapping[str, Any]
CocoResults = Sequence[Mapping[str, Any]] | CocoDocument


def encode_json(content: object, argument_name: str) -> str:
    """`content` as JSON text. NumPy and torch values become numbers and lists."""

    def convert_value(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        if isinstance(value, PathLike):
            return fspath(value)
        raise TypeError(f"it holds a value of type {type(value).__name__}")

    try:
        return json.dumps(content, default=convert_value)
    except (TypeError, ValueError) as error:
        raise DataError(f"`{argument_name}` must be a path, or COCO dicts and lists, but {error}.") from None


def read_truth_document(document: CocoDocument, subset: str | None) -> tuple[ImageSet, list[str]]:
    """The image set of a COCO dict, and notes on its problems."""
    if not isinstance(document, Mapping) or not {"images", "categories"} <= document.keys():
        raise DataError(
            "`truth` must be a path, or a COCO dict with `images`, `annotations` and `categories`."
        )
    with TemporaryDirectory() as directory:
        # The reader searches the file's parent directories for images, so those must be empty.
        path = Path(directory).resolve() / "coco" / "annotations" / "truth.json"
        path.parent.mkdir(parents=True)
        path.write_text(encode_json(document, "truth"), encoding="utf-8")
        try:
            truth, problems = read_labels(path, subset=subset, verify_images=False)
        except DataError as error:
            raise DataError(str(error).replace(str(path), "`truth`")) from None
    return truth, [f"`truth`: {problem.message}" for problem in problems]
