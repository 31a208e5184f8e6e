"""Running a suite: one study on each of several datasets, into one directory."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsodbench.bench.config.study import StudySource, read_study
from fsodbench.bench.config.suite import get_suite_root, list_members, select_members
from fsodbench.bench.planning.plan import Plan
from fsodbench.bench.planning.request import Request, resolve_study
from fsodbench.bench.run import Outcome, open_results, run_plan
from fsodbench.errors import StudyError, UserError

_RUN_OPTIONS = ("workers", "threads", "ranks", "tensorboard", "export_sets", "quiet")


@dataclass(frozen=True)
class SuiteOutcome:
    directory: Path  # Holds one results directory for each dataset.
    outcomes: dict[str, Outcome]  # By dataset.
    absent_datasets: list[str]  # Listed by the suite, but not under its root.


def list_suite_datasets(
    study: StudySource, data: str | Path | None = None, datasets: Sequence[str] = ()
) -> tuple[list[str], list[str]]:
    """The names of the selected datasets, by default all that are present, and of those that are absent."""
    parsed_study, path = read_study(study)
    if parsed_study.suite is None:
        raise StudyError(f"{path.stem} has no `suite` table, so it has no datasets to select.")
    root = get_suite_root(parsed_study, path.parent, data)
    members = list_members(parsed_study, root)
    return (
        [member.spec.name for member in select_members(members, datasets, root)],
        [member.spec.name for member in members if root and not member.directory],
    )


def run_suite(
    study: StudySource,
    data: str | Path | None = None,
    out: str | Path | None = None,
    *,
    datasets: Sequence[str] = (),
    **options: Any,
) -> SuiteOutcome:
    """Run the study on each dataset under `data`, or on `datasets`, into `out/DATASET`.

    The options are those of `plan_study` and `run_plan`. Every dataset is validated before any is trained on.
    """
    run_options = {name: options.pop(name) for name in _RUN_OPTIONS if name in options}
    names, absent_names = list_suite_datasets(study, data, datasets)
    plans = {}
    source_data = None
    for name in names:
        try:
            plans[name] = Plan(
                resolve_study(Request(study=study, data=data, dataset=name, **options)), source_data
            )
        except UserError as error:
            raise type(error)(f"{name}: {error}") from None
        source_data = plans[name].source_data
    directory = open_results(plans[names[0]].name.partition("/")[0], out).directory
    if (directory / "study.json").exists():
        raise UserError(
            f"{directory} holds the results of one dataset, but a suite's --out gets a subdirectory for each."
        )
    outcomes = {name: run_plan(plan, directory / name, **run_options) for name, plan in plans.items()}
    return SuiteOutcome(directory, outcomes, absent_names)
