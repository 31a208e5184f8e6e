"""A command's options, and the runs that they resolve to before any data is read."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

from fsodbench.analysis.storage.results import Run, SuiteInfo
from fsodbench.bench.config.cluster import Cluster
from fsodbench.bench.config.study import (
    DatasetSpec,
    Seed,
    Shots,
    Study,
    StudySource,
    Variant,
    read_study,
    require_distinct,
)
from fsodbench.bench.config.study_data import list_class_splits
from fsodbench.bench.config.suite import describe_suite, get_suite_root, list_members, select_members
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.bench.planning.variants import ResolvedVariant, assign_source, resolve_variant
from fsodbench.errors import StudyError, format_unknown_name
from fsodbench.methods.config.recipes import get_recipe_name, is_recipe_file, read_built_in_recipe
from fsodbench.methods.config.resolution import MissingSectionError, resolve_settings
from fsodbench.methods.plugins.loader import PluginSnapshot
from fsodbench.methods.registry import get_methods, list_slots, load_plugin, reload_plugins, snapshot_plugins
from fsodbench.validation import parse_dataclass


@dataclass(frozen=True, kw_only=True)
class Request:
    """`methods`, `shots` and `seeds` replace the study file's lists, unless they are empty."""

    study: StudySource
    data: str | Path | None = None
    dataset: str | None = None  # The dataset to plan, if the study is a suite.
    shot_lists: str | Path | None = None  # Replaces `dataset.shot_lists`; relative to the working directory.
    source: str | Path | None = None  # The source dataset's directory; it replaces `source.path`.
    methods: Sequence[str] = ()
    shots: Sequence[int | str] = ()
    seeds: Sequence[int | str] = ()
    dev: bool = False
    recipe: str | None = None
    plugins: Sequence[str | Path] = ()
    device: str = "auto"
    precision: str = "auto"
    cluster: Cluster | None = None
    scores_only: bool = False  # Skip the cost and attention jobs.


@dataclass(frozen=True, kw_only=True)
class _Selection:
    methods: tuple[str, ...]
    shots: tuple[Shots, ...]
    seeds: tuple[Seed, ...]


@dataclass(frozen=True)
class ResolvedStudy:
    request: Request
    name: str
    study: Study
    path: Path
    data_directory: Path | None  # Overrides `study.dataset.path`.
    suite: SuiteInfo | None
    recipe: str  # A built-in name or a path; `study.recipe` is its name in results.
    runtime: Runtime
    plugins: PluginSnapshot
    variants: dict[str, ResolvedVariant]
    cells: list[tuple[str, Shots, int]]  # The selected splits, shot counts and seeds.
    runs: list[Run]
    profiled_runs: list[Run]  # For each method and split, the run whose cost and attention are measured.


def resolve_study(request: Request) -> ResolvedStudy:
    """Validate the study file, and build each of its methods once."""
    study, path = read_study(request.study)
    selection = parse_dataclass(
        _Selection, {key: getattr(request, key) for key in ("methods", "shots", "seeds")}, ""
    )
    select_runtime = request.cluster.select_runtime if request.cluster else Runtime.from_options
    runtime = select_runtime(request.device, request.precision)
    reload_plugins()
    for plugin in request.plugins:
        load_plugin(Path(plugin).absolute())
    recipe = request.recipe or study.recipe
    if is_recipe_file(recipe):
        recipe = str(((Path() if request.recipe else path.parent) / Path(recipe).expanduser()).absolute())
    recipe_names = {get_recipe_name(recipe), get_recipe_name(study.recipe)}
    for key in study.settings.keys() - recipe_names:
        read_built_in_recipe(key)
    name = path.stem + f"-{get_recipe_name(recipe)}" * (len(recipe_names) > 1) + "-dev" * request.dev
    name += f"/{request.dataset}" if study.suite else ""
    study, data_directory, suite = _select_dataset(_override_paths(study, request), path, request)
    study = _add_selected_methods(replace(study, recipe=get_recipe_name(recipe)), selection.methods)
    variants = {
        variant.label: assign_source(
            resolve_variant(variant, recipe, study.settings.get(study.recipe)),
            (path.parent / Path(variant.source_model).expanduser()).absolute()
            if variant.source_model
            else None,
            study.source.name if study.source else None,
        )
        for variant in (
            _list_supported_variants(study, recipe, selection.methods)
            if len(recipe_names) > 1
            else study.list_variants()
        )
    }
    if len({variant.settings.other_objects for variant in variants.values()}) > 1:
        raise StudyError("`other_objects` is part of the protocol, so every method of a study must share it.")
    if variants:
        _reject_unread_sections(study, variants)
    plugins = snapshot_plugins(
        kind for variant in variants.values() for kind in variant.settings.list_part_kinds()
    )

    labels = [label for label in variants if not selection.methods or _is_selected(label, selection.methods)]
    shots = selection.shots or study.shots
    seeds = selection.seeds or study.seeds
    require_distinct("shots", shots)
    require_distinct("seeds", seeds)
    splits = [split.name for split in list_class_splits(study.dataset)]
    require_distinct("dataset.splits", splits)
    cells = list(product(splits, shots, seeds))
    runs = [Run(label, *cell, study.get_base_seed(cell[2])) for label in labels for cell in cells]
    if unsupported := [label for label in labels if 0 in shots and not variants[label].allows_zero_shots]:
        raise StudyError(f"`shots` cannot hold 0: {unsupported[0]} needs at least one shot of each class.")
    profiled_cell = None if request.scores_only else select_profiled_cell(shots, seeds)
    profiled_runs = [run for run in runs if (run.shots, run.seed) == profiled_cell]
    return ResolvedStudy(
        request,
        name,
        study,
        path,
        data_directory,
        suite,
        recipe,
        runtime,
        plugins,
        variants,
        cells,
        runs,
        profiled_runs,
    )


def _override_paths(study: Study, request: Request) -> Study:
    """`study` with the request's shot lists and source. A source that it lacks has only base classes."""
    if request.source:
        directory = Path(request.source).absolute()
        source = study.source or DatasetSpec(name=directory.resolve().name)
        study = replace(study, source=replace(source, path=str(directory), scenes=None))
    if request.shot_lists:
        shot_lists = str(Path(request.shot_lists).absolute())
        study = replace(study, dataset=replace(study.dataset, shot_lists=shot_lists))
    return study


def _select_dataset(
    study: Study, path: Path, request: Request
) -> tuple[Study, Path | None, SuiteInfo | None]:
    """The study of the one dataset that `request` selects, that dataset's directory, and its suite."""
    if study.suite is None:
        if request.dataset is not None:
            raise StudyError(f"{path.stem} has no `suite` table, so it has no datasets to select.")
        return study, Path(request.data) if request.data else None, None
    if request.dataset is None:
        raise StudyError(f"{path.stem} is a suite; pass one `dataset`, or call `run_suite` for all.")
    root = get_suite_root(study, path.parent, request.data)
    members = list_members(study, root)
    (member,) = select_members(members, [request.dataset], root)
    suite = describe_suite(study, members)
    member_study = replace(study, title=f"{suite.title}: {member.spec.name}", dataset=member.spec, suite=None)
    return member_study, member.directory, suite


def _reject_unread_sections(study: Study, variants: dict[str, ResolvedVariant]) -> None:
    """A shared section is skipped by a method without that slot, but one method must have it."""
    slots = {slot for variant in variants.values() for slot, _ in variant.settings.list_part_kinds()}
    for section in study.settings.get(study.recipe, {}).keys() & set(list_slots()) - slots:
        raise StudyError(
            f"`settings.{study.recipe}.{section}` is set, but no method of the study has that part."
        )


def select_profiled_cell(shots: Sequence[Shots], seeds: Sequence[int]) -> tuple[Shots, int]:
    """The largest shot count other than "all", and the first seed."""
    return max(shots, key=lambda count: -1 if count == "all" else count), seeds[0]


def _list_supported_variants(study: Study, recipe: str, selection: Sequence[str]) -> list[Variant]:
    """The variants that a recipe other than the study's has settings for.

    Those in `selection` are kept, as are all if none is supported, so that resolving them raises the error.
    """
    variants = study.list_variants()
    unsupported = []
    for variant in variants:
        try:
            resolve_settings(variant.method, recipe, study.settings.get(study.recipe), variant.settings)
        except StudyError as error:  # `resolve_variant` reports the other errors, with the label.
            if isinstance(error, MissingSectionError) and not _is_selected(variant.label, selection):
                unsupported.append(variant.label)
    if len(unsupported) == len(variants):
        return variants
    if unsupported and not selection:
        logging.getLogger("fsodbench").warning(
            "Skipping %s: the %s recipe has no settings for them.", ", ".join(unsupported), study.recipe
        )
    return [variant for variant in variants if variant.label not in unsupported]


def _is_selected(label: str, selection: Sequence[str]) -> bool:
    return label in selection or label.partition("[")[0] in selection


def _add_selected_methods(study: Study, selection: Sequence[str]) -> Study:
    """The study, with any selected method that is registered but that its file does not list."""
    labels = [variant.label for variant in study.list_variants()]
    unlisted_methods = [
        name for name in dict.fromkeys(selection) if not any(_is_selected(label, [name]) for label in labels)
    ]
    for name in unlisted_methods:
        if name not in get_methods():
            raise StudyError(format_unknown_name("method", name, {*labels, *get_methods()}))
    return replace(study, methods=(*study.methods, *unlisted_methods))
