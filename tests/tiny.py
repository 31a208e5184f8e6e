"""Studies that run in seconds, offline. The `tiny` recipe has a random backbone and three steps a stage."""

import json
from collections.abc import Mapping
from pathlib import Path

STUDY = {
    "recipe": "tiny",
    "shots": [2],
    "seeds": [0],
    "methods": ["meta_rcnn"],
    "dataset": {"name": "scenes", "scenes": {"train_images": 24, "test_images": 6}},
}


def write_study(path, **keys):
    """Write `STUDY` with some top-level keys replaced, and return its path. None removes a key.

    As in `write_study(tmp_path / "a.toml", methods=["ffa"], settings={"tiny": {"base": {"steps": 9}}})`.
    """
    path = Path(path)
    lines = (f"{key} = {format_toml(value)}\n" for key, value in (STUDY | keys).items() if value is not None)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(lines), encoding="utf-8")
    return path


def format_toml(value):
    """A value as TOML on one line."""
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(f"{format_toml(str(key))} = {format_toml(item)}" for key, item in value.items())
            + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return json.dumps(value, ensure_ascii=False, default=str)
