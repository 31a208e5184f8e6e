"""The names, defaults and digests that stored files depend on. `python tests/stored_names.py` refreshes them.

Job keys hash only the settings that differ from their defaults. A changed default therefore needs a new
`revision`, or old results would be reused for the new value.
"""

import inspect
import json
import os
import sys
from contextlib import ExitStack
from dataclasses import asdict, is_dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from method_cases import SMALL_BACKBONES
from tiny import write_study

import fsodbench
from fsodbench.bench.engine import trainer
from fsodbench.bench.engine.inputs import loading
from fsodbench.data.sampling.closeups import Closeups
from fsodbench.data.sampling.mining import Mining
from fsodbench.data.transforms.augment import Augmentation
from fsodbench.data.transforms.crops import Cropping
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.methods.catalogue import list_built_in_methods
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.conformance import Fixture
from fsodbench.methods.inference import encode_support
from fsodbench.methods.registry import find_method, list_parts, list_slots
from fsodbench.methods.stages import CustomStage, FineTuning, Stage
from fsodbench.methods.state import get_model_state

PINNED_PATH = Path(__file__).parent / "released" / "stored_names.json"
_DATASET = {
    "name": "scenes",
    "path": str(Path(__file__).parent / "released" / "v0.1.0" / "data"),
    "base": ["cross", "target"],
    "novel": ["flag"],
}
_KEYED_METHODS = [
    "meta_rcnn",
    "xqsa",
    {"name": "ffa", "reseed": 1, "settings": {"aggregator": {"queries_per_class": 2}}},
    {"name": "proto_rcnn", "settings": {"finetune": {"rewind": 0.25, "mining": {"sure": 0.5}}}},
    {"name": "tfa", "settings": {"stages": ["base", "finetune", "refine"], "refine": {"drops": [1]}}},
]


def list_built_in_parts():
    return {
        f"{slot}.{kind}": part_type
        for slot in list_slots()
        for kind, part_type in list_parts(slot).items()
        if part_type.__module__.startswith("fsodbench.")
    }


def collect_weight_names():
    """By slot and kind, with the detector's own weights under `detector.KIND`. Indices become `#`."""
    names = {}
    for recipe in ("tiny", "paper"):
        for method in set(list_recipe_methods(recipe)) & set(list_built_in_methods()):
            parts = resolve_settings(method, recipe, SMALL_BACKBONES.get(recipe)).prepare_inference().parts
            for name in get_model_state(build_model(parts, class_count=2)):
                slot, _, relative_name = name.partition(".")
                if slot not in parts:
                    slot = "detector"
                    relative_name = name
                pattern = ".".join("#" if x.isdigit() else x for x in relative_name.split("."))
                names.setdefault(f"{slot}.{parts[slot]['kind']}", set()).add(pattern)
    return {part: sorted(patterns) for part, patterns in names.items()}


def collect_memory_keys():
    keys = {}
    for method in list_built_in_methods():
        if find_method(method).is_adapter:  # It encodes no supports, and would download a model.
            continue
        fixture = Fixture(resolve_settings(method, "tiny"))
        tables = encode_support(fixture.build_model(perturb=False), fixture.support).get_tables()
        keys[method] = sorted(f"{name}/{key}" for name, table in tables.items() for key in table)
    return keys


def read_defaults(target):
    """The default of each keyword-only argument. A required one, or a nested table, is a placeholder."""
    defaults = {}
    for parameter in inspect.signature(target).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY:
            default = "<required>" if parameter.default is parameter.empty else parameter.default
            default = asdict(default) if is_dataclass(default) else default
            defaults[parameter.name] = json.loads(json.dumps(default, default=repr))
    return defaults


def collect_defaults():
    """By section, the revision that a change of a default must increment, and the defaults."""
    sections = {name: (part_type.revision, part_type) for name, part_type in list_built_in_parts().items()}
    sections |= {
        "query": (loading.REVISION, QuerySize),
        "support": (loading.REVISION, Cropping),
        "base": (trainer.REVISION, Stage),
        "finetune": (trainer.REVISION, FineTuning),
        "custom stage": (trainer.REVISION, CustomStage),
        "augment": (trainer.REVISION, Augmentation),
        "closeups": (trainer.REVISION, Closeups),
        "mining": (trainer.REVISION, Mining),
    }
    return {
        name: {"revision": revision, "defaults": read_defaults(target)}
        for name, (revision, target) in sections.items()
    }


def compute_digests():
    """Dataset digests and job keys, with every revision set to 1 so that only the key format is pinned."""
    import_module("fsodbench.bench.planning.plan")  # Imports every module whose revision is in a job key.
    with ExitStack() as stack:
        directory = Path(stack.enter_context(TemporaryDirectory()))
        stack.enter_context(mock.patch.dict(os.environ, FSODBENCH_HOME=str(directory)))
        for part_type in list_built_in_parts().values():
            stack.enter_context(mock.patch.object(part_type, "revision", 1))
        for module in [x for name, x in sys.modules.items() if name.startswith("fsodbench.")]:
            for name in [name for name in vars(module) if name.endswith("REVISION")]:
                stack.enter_context(mock.patch.object(module, name, 1))
        study = write_study(directory / "study.toml", dataset=_DATASET, methods=_KEYED_METHODS)
        plan = fsodbench.plan_study(study, device="cpu", precision="fp32")
        digests = {"training set": plan.training_digest, "test set": plan.protocol.test_images}
        # The key of the cost job depends on the hardware.
        jobs = [job for run_jobs in plan.runs.values() for job in (*run_jobs.scored, run_jobs.attention)]
        labels = [run.method for run in plan.runs]
        return digests | {label: [job.key[:12] for job in jobs if job.label == label] for label in labels}


COLLECTORS = {
    "weight_names": collect_weight_names,
    "memory_keys": collect_memory_keys,
    "settings": collect_defaults,
    "digests": compute_digests,
}


def read_pinned_values():
    return json.loads(PINNED_PATH.read_text(encoding="utf-8"))


def list_unsafe_changes(pinned_settings, settings):
    """Settings that model files store and that no longer exist, and defaults changed within a revision."""
    problems = []
    for section, pinned in pinned_settings.items():
        current = settings.get(section, {"defaults": {}})
        for name, default in pinned["defaults"].items():
            if name not in current["defaults"]:
                problems.append(f"{section}.{name} was removed, but model files store it.")
            elif current["defaults"][name] != default and current["revision"] == pinned["revision"]:
                problems.append(f"The default of {section}.{name} changed; increment its revision.")
    return problems


def format_values(values):
    """JSON with one line for each entry of a section."""
    sections = []
    for section, entries in values.items():
        lines = ",\n".join(f'  "{name}": {json.dumps(value)}' for name, value in sorted(entries.items()))
        sections.append(f'"{section}": {{\n{lines}\n}}')
    return "{\n" + ",\n".join(sections) + "\n}\n"


if __name__ == "__main__":
    current_values = {section: collect() for section, collect in COLLECTORS.items()}
    pinned_settings = read_pinned_values()["settings"] if PINNED_PATH.exists() else {}
    if problems := list_unsafe_changes(pinned_settings, current_values["settings"]):
        sys.exit("\n".join(problems))
    PINNED_PATH.write_text(format_values(current_values), encoding="utf-8")
