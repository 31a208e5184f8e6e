"""FPD's Table 5, measured for any methods, as a results directory that `fsodbench report` can read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from fsodbench.analysis.metrics.protocol import Protocol
from fsodbench.analysis.storage.archive import archive_rows
from fsodbench.analysis.storage.results import Results, StudyInfo
from fsodbench.bench.profiling.contention import limit_idle_waits
from fsodbench.bench.profiling.cost import clear_contended_timings
from fsodbench.bench.profiling.profile import profile
from fsodbench.errors import UserError
from fsodbench.methods import registry
from fsodbench.methods.config.recipes import get_recipe_name
from fsodbench.methods.config.resolution import list_recipe_methods, resolve_settings
from fsodbench.methods.contract import Size

_PAPER_TABLE = "fpd:5"
_IMAGE_SIZE = (375, 500)  # The most common size in VOC; each method resizes it by its recipe.
_COLUMNS = (
    "method recipe dataset split shots classes height width params_total params_trainable gmacs "
    "latency_ms latency_p95_ms fps support_ms peak_memory_mb proposals device threads precision timed_alone"
)
_NOTES = (
    "Weights are synthetic and images are noise, so nothing here is an accuracy. No score threshold applies: "
    "every class's branch runs, which a trained dense detector often skips.",
    "Each method runs at its recipe's size for a 4:3 image, so compare rows of the same size.",
    "MACs are those of fsodbench's implementation, which runs class-independent operations only once.",
)


def assign_recipes(methods: Sequence[str], recipe: str) -> dict[str, str]:
    """Return the recipe of each of `methods`, by default all. One without a `paper` recipe gets `laptop`."""
    recipes = dict.fromkeys(list_recipe_methods(recipe), recipe)
    if recipe == "paper":
        recipes |= {name: "laptop" for name in list_recipe_methods("laptop") if name not in recipes}
    return {name: recipes.get(name, recipe) for name in methods} or recipes


def write_cost_table(
    out: Path | str,
    methods: Sequence[str] = (),
    *,
    recipe: str = "paper",
    classes: Sequence[int] = (20, 80),
    sizes: Sequence[Size] = (),
    plugins: Sequence[Path] = (),
    progress: Callable[[str], None] = lambda method: None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Profile `methods`, by default all, and write `study.json` and `cost.csv`. `options` go to `profile`.

    Other methods' rows in `out` are kept if they have the same `recipe`, `repeats` and environment.
    """
    results = Results(out := Path(out))
    if (out / "study.json").exists() and (results.list_runs() or results.info.paper_table != _PAPER_TABLE):
        raise UserError(f"{out} holds the results of a study; choose another --out.")
    if (out / "cost.csv").exists() and not (out / "study.json").exists():
        raise UserError(f"{out / 'cost.csv'} exists and was not written by `profile`; choose another --out.")
    for plugin in plugins:
        registry.load_plugin(plugin)
    recipes = assign_recipes(methods, recipe)
    settings = {name: resolve_settings(name, method_recipe) for name, method_recipe in recipes.items()}
    out.mkdir(parents=True, exist_ok=True)
    rows = []
    with limit_idle_waits():
        for name, method_settings in settings.items():
            progress(name)
            method_sizes = sizes or [method_settings.query.compute_size(*_IMAGE_SIZE)]
            rows += profile(name, recipe=recipes[name], classes=classes, sizes=method_sizes, **options)

    protocol = Protocol(
        test_images="none",
        test_count=0,
        shot_source="noise",
        rule="coco",
        max_detections=None,
        size_rule="area",
        size_names=("small", "medium", "large"),
        size_edges_px=(32, 96),
        other_objects="background",
        scoring="whole-set",
        recipe=get_recipe_name(recipe),
        pretraining="none",
        dev=False,
    )
    table = pd.DataFrame(map(clear_contended_timings, rows)).assign(dataset="noise")
    notes = [*_NOTES, f"Latency is the median of {rows[0]['repeats']} runs after a warm-up."]
    notes += ["The time to encode supports is scaled up from that of a few classes."]
    stored = results.read_table("cost").reindex(columns=_COLUMNS.split())
    is_kept = ~stored["method"].isin(list(settings))
    if is_kept.any():
        info = results.info
        is_kept &= (info.protocol, info.environment) == (protocol, rows[0]["environment"])
        is_kept &= set(notes) <= set(info.notes)  # They state the number of timed runs.
    table = pd.concat([stored[is_kept], table]) if is_kept.any() else table
    if laptop_methods := list(table.loc[table["recipe"] != protocol.recipe, "method"].unique()):
        notes.append(
            f"These have no paper recipe, and run at the laptop recipe: {', '.join(laptop_methods)}."
        )
    info = StudyInfo(
        name="cost",
        title="What each method costs",
        notes=tuple(notes),
        dataset="noise",
        splits={},
        shots=tuple(sorted(set(table["shots"].tolist()))),
        seeds=(),
        methods=tuple(table["method"].unique()),
        protocol=protocol,
        environment=rows[0]["environment"],
        paper_table=_PAPER_TABLE,
    )
    with results.begin_transaction() as staged:
        archive_rows(staged, {"cost": (~is_kept).tolist()})
        staged.write_info(info)
        staged.write_table("cost", table.reindex(columns=_COLUMNS.split()))
    return rows
