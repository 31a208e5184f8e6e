"""Classifying the rows of a results directory as current or outdated for a plan. This module writes nothing.

`keys.csv` gives each measured row's key. A row whose key the plan would compute again is current, and needs
no job even if the store has been deleted. Any other row is outdated.
"""

from dataclasses import astuple, dataclass
from functools import cache
from typing import Any

from fsodbench.analysis.metrics import scores
from fsodbench.analysis.storage.flags import get_archive_names
from fsodbench.analysis.storage.results import PER_RUN_TABLES, Results, Run
from fsodbench.bench.config.study import Variant
from fsodbench.bench.engine import predictor, trainer
from fsodbench.bench.engine.inputs import loading
from fsodbench.bench.jobs import tasks
from fsodbench.bench.jobs.job import Job
from fsodbench.bench.planning.plan import Plan, deduplicate_jobs
from fsodbench.bench.planning.request import select_profiled_cell
from fsodbench.bench.planning.variants import ResolvedVariant, assign_source, resolve_variant
from fsodbench.data.files import format_truncated_list
from fsodbench.errors import UserError
from fsodbench.methods.config.recipes import read_recipe
from fsodbench.methods.registry import get_methods
from fsodbench.store import Store, make_key

RUN_COLUMNS = ["method", "split", "shots", "seed"]
_TABLES = (*PER_RUN_TABLES, "paired")
_SUBDIRECTORIES = ("truth", "detections", "shots", "sets", "heatmaps", "tables", "figures", "tensorboard")
_OUT_HINT = "Choose another --out, or delete that directory."
Row = dict[Any, Any]


@dataclass(frozen=True)
class ResultIndex:
    current: set[Run]
    outdated: list[Run]
    absent_from_store: set[Run]  # Current runs of the plan whose jobs the store lacks.
    jobs: list[Job]  # Those that the results directory needs to be complete, parents first.


def read_key_rows(results: Results) -> dict[tuple[Any, ...], Row]:
    rows = results.read_table("keys").to_dict("records")
    return {tuple(row.get(name) for name in RUN_COLUMNS): row for row in rows}


def compute_run_digests(plan: Plan) -> Row:
    """The digests that `keys.csv` stores with each key, to classify rows whose key cannot be recomputed.

    The prefixes keep a digest from being read as a number.
    """
    study = plan.study
    revisions = (
        loading.REVISION,
        trainer.REVISION,
        predictor.REVISION,
        tasks.PREDICT_REVISION,
        scores.REVISION,
    )
    settings: tuple[object, ...] = (
        read_recipe(plan.recipe),
        study.settings.get(study.recipe),
        study.base_seeds,
    )
    if plan.source_data:
        settings += (plan.source_data.get_base_set(plan.protocol.other_objects)[1],)
    splits = [(astuple(data.split), data.tiles and astuple(data.tiles)) for data in plan.data.splits.values()]
    return {
        "shared_settings": "s" + make_key(revisions, settings, splits)[:12],
        "training_data": "t" + plan.training_digest[:12],
        "data_folder": "f"
        + make_key(None if study.dataset.scenes else str(plan.data.directory.resolve()))[:12],
    }


def index_results(plan: Plan, results: Results, store: Store) -> ResultIndex:
    """Raises `UserError` if running `plan` would overwrite another study's results or a user's files."""
    _validate_directory(plan, results)
    measured = [run for run in results.list_runs() if run.source == "measured"]
    keys = read_key_rows(results)  # Read after the scores, because they are written first.
    digests = compute_run_digests(plan)
    if unkeyed_runs := [run for run in measured if "key" not in keys.get(run.key, {})]:
        raise UserError(
            f"{results.directory / 'keys.csv'} has no key for the scores of {unkeyed_runs[0].method}. "
            f"Restore that file. {_OUT_HINT}"
        )
    for row in (digests | keys[run.key] for run in measured):
        if row["training_data"] != digests["training_data"] and row["data_folder"] != digests["data_folder"]:
            raise UserError(
                f"The scores in {results.directory} were trained on other images or labels than those in "
                f"{plan.data.directory}. Check --data. {_OUT_HINT}"
            )

    @cache
    def find_variant(label: str) -> ResolvedVariant | None:
        if label in plan.variants or label not in get_methods():
            return plan.variants.get(label)
        # A registered method that an earlier `--methods` added.
        study = plan.study
        variant = resolve_variant(Variant(label, label, {}), plan.recipe, study.settings.get(study.recipe))
        return assign_source(variant, None, study.source.name if study.source else None)

    def is_current(run: Run, row: Row) -> bool:
        # With `auto`, the precision depends on the machine, and changing machines must invalidate no row.
        precision = plan.runtime.precision
        if plan.request.precision == "auto":
            precision = row.get("precision", precision)
        if run.split not in plan.data.splits or run.base_seed != plan.study.get_base_seed(run.seed):
            return False
        if run in plan.runs and precision == plan.runtime.precision:
            return bool(plan.runs[run].score.key == row["key"])
        try:
            if variant := find_variant(run.method):
                return bool(plan.job_factory.create_jobs(run, variant, precision).score.key == row["key"])
        except UserError:
            return False
        # Its plug-in is not loaded, or its variant was removed from the study.
        has_same_digests = all(
            row.get(name) == digests[name] for name in ("shared_settings", "training_data")
        )
        return has_same_digests and precision == row.get("precision")

    current = {run for run in measured if is_current(run, keys[run.key])}
    absent_from_store = {
        run
        for run in current & plan.runs.keys()
        if not store.get_job_directory(plan.runs[run].score.key).exists()
    }
    outdated = [run for run in measured if run not in current]
    return ResultIndex(
        current, outdated, absent_from_store, _list_required_jobs(plan, results, current, absent_from_store)
    )


def _list_required_jobs(
    plan: Plan, results: Results, current: set[Run], absent_from_store: set[Run]
) -> list[Job]:
    jobs = [
        job for run, run_jobs in plan.runs.items() if run not in absent_from_store for job in run_jobs.scored
    ]
    default_cell = select_profiled_cell(plan.study.shots, plan.study.seeds)
    outdated_runs = results.list_outdated_runs()
    # An outdated row becomes current again with its run if both are in the same archive entry.
    current_keys = {(run.key, outdated_runs.get(run, "")) for run in current}
    for kind, name in (("attention", "map_scores"), ("cost", "cost")):
        table = results.read_table(name)
        keys = table.reindex(columns=RUN_COLUMNS).itertuples(index=False, name=None)
        profiled_keys = {
            row[0][:2] for row in zip(keys, get_archive_names(table), strict=True) if row in current_keys
        }
        for run in plan.profiled_runs:
            # An added seed is not profiled, and a model that the store lacks is not retrained for profiling.
            if run not in absent_from_store and (
                (run.shots, run.seed) == default_cell or run.key[:2] not in profiled_keys
            ):
                jobs.append(getattr(plan.runs[run], kind))
    return deduplicate_jobs(jobs)


def _validate_directory(plan: Plan, results: Results) -> None:
    directory = results.directory
    if directory.exists() and not directory.is_dir():
        raise UserError(f"--out must be a directory, and {directory} is a file.")
    if not results.get_read_path("study.json").exists():
        names = (*(f"{name}.csv" for name in _TABLES), *_SUBDIRECTORIES, "index.html")
        if conflicting_names := [name for name in names if (directory / name).exists()]:
            raise UserError(
                f"{directory} is not a results directory, and its {format_truncated_list(conflicting_names)} "
                "would be overwritten. Choose another --out."
            )
        return
    info = results.info
    runs = results.list_runs()
    if not runs:
        return
    try:
        info.protocol.check_compatibility(plan.protocol, f"The scores in {directory} and this study")
    except UserError as error:
        raise UserError(f"{error} {_OUT_HINT}") from None
    if info.name != plan.name:
        raise UserError(
            f"{directory} holds the results of the study {info.name!r}, not {plan.name!r}. {_OUT_HINT}"
        )
    for run in (run for run in runs if run.source == "imported"):
        if run.method in plan.variants:
            raise UserError(
                f"{directory} has imported scores labelled {run.method!r}; give the method another `label`."
            )
        split = plan.data.splits[run.split].split if run.split in plan.data.splits else None
        if split is None or info.splits[run.split] != {"base": split.base, "novel": split.novel}:
            raise UserError(f"{directory} has imported scores for another split of the classes. {_OUT_HINT}")
