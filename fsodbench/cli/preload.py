"""The import of torch, for commands that need a model."""

from importlib import import_module


def preload_torch() -> None:
    """Import torch and timm with garbage collection paused. Call it before any lazy import of them."""
    import_module("fsodbench.bench.engine.preload")
