"""A model's weights in memory: loading pretrained ones, freezing, extracting and restoring them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from torch import Tensor, nn

from fsodbench.errors import StudyError, UserError, format_unknown_name
from fsodbench.methods.backbones.trunk import CacheableTrunk
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import ExternalModel, FewShotDetector, Part
from fsodbench.methods.stages import PartSettings


def load_pretrained(model: FewShotDetector) -> None:
    for module in list(model.modules()):
        if isinstance(module, Part):
            module.load_pretrained()


def get_cacheable_trunk(model: FewShotDetector) -> CacheableTrunk | None:
    """The frozen network of the model's backbone, whose outputs can replace the pixels, if there is one."""
    trunk = getattr(getattr(model, "backbone", None), "trunk", None)
    return trunk if isinstance(trunk, CacheableTrunk) else None


def find_module(model: FewShotDetector, name: str, purpose: str) -> nn.Module:
    modules: dict[str, nn.Module] = {key: module for key, module in model.named_modules() if key}
    if name not in modules:
        raise StudyError(format_unknown_name(purpose, name, (key for key in modules if key.count(".") < 2)))
    return modules[name]


def freeze_modules(model: FewShotDetector, names: Sequence[str]) -> None:
    """Stop the gradients of these modules, and the running statistics of their normalisation layers."""
    for name in names:
        for module in find_module(model, name, "part to freeze").requires_grad_(False).modules():
            if getattr(module, "track_running_stats", False):
                module.eval()


@contextmanager
def interpolate_weights(model: FewShotDetector, weight: float) -> Iterator[None]:
    """On exit, move each parameter by `weight` towards its value on entry (Wortsman et al., 2022).

    Parameters that were created in between are unchanged.
    """
    initial = {x: x.detach().clone() for x in model.parameters() if x.requires_grad and weight}
    yield
    for parameter in initial.keys() & model.parameters():
        parameter.detach().lerp_(initial[parameter].to(parameter), weight)


def get_model_state(model: FewShotDetector) -> dict[str, Tensor]:
    """The model's own tensors, not copies, by their stored names. Those of external models are excluded."""
    external = tuple(
        f"{name}." for name, module in model.named_modules() if isinstance(module, ExternalModel)
    )
    state = {}
    for key, tensor in model.state_dict().items():
        if not key.startswith(external):
            child, dot, rest = key.partition(".")
            state[model.stored_names.get(child, child) + dot + rest] = tensor
    return state


def set_model_state(model: FewShotDetector, state: Mapping[str, Tensor], *, strict: bool = True) -> None:
    """Without `strict`, a name that only the model or only `state` has is skipped."""
    targets = get_model_state(model)
    shared = targets.keys() & state.keys()
    mismatched = {key for key in shared if targets[key].shape != state[key].shape}
    if mismatched := mismatched | (targets.keys() ^ state.keys() if strict else set()):
        raise UserError(
            f"The weights do not fit the model that their settings describe: see {min(mismatched)}."
        )
    for key in shared:
        targets[key].copy_(state[key])


def restore_model(
    parts: PartSettings, class_count: int, state: Mapping[str, Tensor], *, seed: int = 0, strict: bool = True
) -> FewShotDetector:
    """The model on the CPU, in evaluation mode.

    Without `strict`, `parts` may differ from those that `state` came from. `seed` initialises new parts.
    """
    model = build_model(parts, class_count, seed)
    for name, module in list(model.named_modules()):
        is_new = bool(name) and not strict and not any(key.startswith(f"{name}.") for key in state)
        if isinstance(module, ExternalModel) or (isinstance(module, Part) and is_new):
            module.load_pretrained()
    set_model_state(model, state, strict=strict)
    return model.eval()
