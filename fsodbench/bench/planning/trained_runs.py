"""Selecting the runs of a study whose trained models a command reads from the store."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from fsodbench.analysis.storage.results import Run
from fsodbench.bench.planning.plan import Plan, plan_study
from fsodbench.errors import UserError, format_unknown_name
from fsodbench.store import Store


def select_split(split: str | None, splits: Collection[str]) -> str:
    """`split`, which may be None only if there is one."""
    if split is None and len(splits) > 1:
        raise UserError(f"The study has the class splits {', '.join(splits)}; choose one with --split.")
    if split is not None and split not in splits:
        raise UserError(format_unknown_name("split", split, splits))
    return split or next(iter(splits))


def plan_trained_runs(
    study: str | Path,
    methods: Sequence[str],
    split: str | None,
    shots: int | str | None,
    seed: int | None,
    **options: Any,
) -> tuple[Plan, list[Run]]:
    """One run of each method, by default at the largest shot count and the first seed.

    `options` go to `plan_study`. Raises `UserError` unless the store has every run's model.
    """
    selection: dict[str, Any] = {
        key: [value] for key, value in {"shots": shots, "seeds": seed}.items() if value is not None
    }
    plan = plan_study(study, methods=methods, **selection, **options)
    split = select_split(split, plan.data.splits)
    runs = [run for run in plan.profiled_runs if run.split == split]
    if not runs:
        raise UserError(f"{plan.name} trains no method, so it has no model.")
    for run in runs:
        if not Store().is_done(plan.runs[run].last_training.key):
            raise UserError(
                f"No model of {run.method} with {run.shots} shots and seed {run.seed} is stored for "
                f"{plan.name}; `fsodbench run` with the same options trains it."
            )
    return plan, runs
