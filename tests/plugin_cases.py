"""Studies of plug-in methods, and the weights and detections that they store."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from checkout import ROOT
from safetensors.torch import load_file
from tiny import write_study

import fsodbench
from fsodbench.analysis.storage.results import Results
from fsodbench.bench.planning.plan import Plan
from fsodbench.store import Store

TRAINING_FREE_TEMPLATE = ROOT / "methods" / "template_training_free.py"
PLUGINS = [ROOT / "tests" / "extension_plugin.py", TRAINING_FREE_TEMPLATE]
BASE_CLASSES = ("cross", "target", "crescent")
NOVEL_CLASSES = ("flag",)
DATASET = {
    "name": "scenes",
    "scenes": {"train_images": 24, "test_images": 3},
    "base": BASE_CLASSES,
    "novel": NOVEL_CLASSES,
}


def make_variant(label, method, **settings):
    return {"name": method, "label": label, "settings": settings}


def plan_methods(directory, methods, *, scores_only=True, plugins=PLUGINS, **study_keys):
    study = write_study(directory / "study.toml", methods=methods, **{"dataset": DATASET} | study_keys)
    return fsodbench.plan_study(
        study, plugins=plugins, device="cpu", precision="fp32", scores_only=scores_only
    )


@dataclass(frozen=True)
class FinishedStudy:
    plan: Plan
    directory: Path
    store: Store
    job_count: int

    def list_training_keys(self, label):
        (jobs,) = (jobs for run, jobs in self.plan.runs.items() if run.method == label)
        return [job.key for job in jobs.trainings]

    def read_stage_weights(self, label):
        """The stored weights after each stage."""
        directories = map(self.store.get_job_directory, self.list_training_keys(label))
        return [load_file(directory / "model.safetensors") for directory in directories]

    def read_detections(self, label):
        results = Results(self.directory)
        (run,) = (run for run in results.list_runs() if run.method == label)
        return pd.read_parquet(results.get_detections_path(run))


def run_methods(directory, methods, **options):
    plan = plan_methods(directory, methods, **options)
    outcome = fsodbench.run_plan(plan, directory / "results", workers=1, threads=1, quiet=True)
    assert outcome.failures == {}
    return FinishedStudy(plan, directory / "results", Store(), outcome.jobs_run)


def list_failed_checks(method, settings=None, plugins=PLUGINS):
    failures = fsodbench.check_method(method, settings, plugins=plugins)
    return [f"{name}: {message}" for name, message in failures.items() if message]
