"""The `scope` column of `paired.csv`: what a paired verdict is conditional on."""

from collections.abc import Collection

_SCOPES = {  # By whether the base models are fixed, and whether the test images are.
    (False, False): "over base trainings",
    (False, True): "for these test images",
    (True, False): "for these base models",
    (True, True): "for these base models and test images",
}
_FIXED_FLAGS = {scope: fixed for fixed, scope in _SCOPES.items()}


def format_scope(*, fixed_models: bool, fixed_images: bool) -> str:
    return _SCOPES[fixed_models, fixed_images]


def has_fixed_images(scope: str) -> bool:
    return scope in _FIXED_FLAGS and _FIXED_FLAGS[scope][1]


def intersect_scopes(scopes: Collection[str]) -> str:
    """The scope in which verdicts of all `scopes` hold. An unknown scope counts as the narrowest."""
    fixed = [_FIXED_FLAGS.get(scope, (True, True)) for scope in scopes]
    return _SCOPES[any(models for models, _ in fixed), any(images for _, images in fixed)]
