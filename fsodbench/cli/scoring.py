"""Commands that score and compare detections."""

__lazy_modules__ = [
    "fsodbench.analysis.compare",
    "fsodbench.analysis.importing",
    "fsodbench.analysis.metrics.sizes",
    "fsodbench.analysis.metrics.standard_metrics",
    "fsodbench.analysis.rescoring",
    "fsodbench.analysis.scoring",
    "fsodbench.analysis.stats.hypotheses",
    "fsodbench.analysis.storage.results",
]

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from fsodbench.analysis.compare import compare, compare_files
from fsodbench.analysis.importing import import_detections
from fsodbench.analysis.metrics.sizes import MIN_OBJECTS
from fsodbench.analysis.metrics.standard_metrics import AR_METRICS, check_metric
from fsodbench.analysis.rescoring import rescore, rescore_files
from fsodbench.analysis.scoring import score
from fsodbench.analysis.stats.hypotheses import EQUIVALENT, describe_equivalence
from fsodbench.analysis.storage.results import is_study
from fsodbench.cli.options import Python, parse_class_names, split_items
from fsodbench.cli.output import JsonFlag, print_json, print_table
from fsodbench.errors import UserError

app = typer.Typer()

Row = dict[str, Any]
Text = str | None
Rule = Annotated[Text, typer.Option(metavar="coco|voc07|voc", help="The AP rule. Default: coco.")]
MaxDetections = Annotated[
    Text,
    typer.Option(
        metavar="N|none",
        help="For each class in each image. Default: COCO's 100, unless the truth exceeds it.",
    ),
]
Sizes = Annotated[
    Text, typer.Option(help="coco (default), aitod, terciles, quartiles, ..., or edges in pixels: 16,32,96.")
]
SizeRule = Annotated[
    Text,
    typer.Option(metavar="area|box", help="Size by the annotation's area (COCO's default) or by its box."),
]
Novel = Annotated[Text, typer.Option(metavar="A,B", help="The novel classes; the others are base.")]
Subset = Annotated[Text, typer.Option(help="A split of the truth, such as val, or a file that lists images.")]
Metric = Annotated[
    str,
    typer.Option(metavar="NAME", help="ap50, ap75, ap (the mean over IoU 0.50:0.95), ar1, ar10 or ar100."),
]
_MAX_NOTES = 5


@app.command("score")
def score_detections(
    truth: Annotated[Path, typer.Argument(help="An annotation file or a dataset's directory.")],
    detections: Annotated[
        Path, typer.Argument(help="COCO JSON, or a directory of YOLO, VOC XML or comp4 files.")
    ],
    rule: Rule = None,
    max_detections: MaxDetections = None,
    sizes: Sizes = None,
    size_rule: SizeRule = None,
    novel: Novel = None,
    subset: Subset = None,
    iou: Annotated[float | None, typer.Option(help="Also give AP at this IoU threshold.")] = None,
    curve: Annotated[bool, typer.Option("--curve", help="Add AP against object size.")] = False,
    errors: Annotated[
        bool, typer.Option("--errors", help="Add the AP50 lost to each error type, by size.")
    ] = False,
    cross_check: Annotated[
        bool, typer.Option("--cross-check", help="Also run pycocotools or mmdet.")
    ] = False,
    python: Python = None,
    as_json: JsonFlag = False,
) -> None:
    """Score detections by class, group and object size."""
    scoring = collect_scoring_options(rule, max_detections, sizes, size_rule, novel, subset)
    result = score(
        truth,
        detections,
        iou=iou,
        curve=curve,
        errors=errors,
        cross_check=cross_check,
        python=python,
        **scoring,
    )
    if as_json:
        print_json(result)
    else:
        _print_scores(
            result, {"ap": "AP", "ap50": "AP50", "ap75": "AP75"} | ({"ap_iou": f"AP@{iou}"} if iou else {})
        )


def _print_scores(result: Row, metrics: dict[str, str]) -> None:
    def format_cells(values: Row, keys: Iterable[str] = metrics) -> list[str]:
        return [*(_format_points(values[key]) for key in keys), _format_object_count(values["objects"])]

    protocol = result["protocol"]
    header = [*metrics.values(), "objects"]
    print(
        f"{result['images']:,} images, {result['detections']:,} detections. Rule {protocol['rule']}, "
        f"cap {protocol['max_detections'] or 'none'}, sizes by {protocol['size_rule']} with edges at "
        f"{', '.join(f'{edge:g}' for edge in protocol['size_edges_px'])} px."
    )
    notes = result["notes"]
    if len(notes) > _MAX_NOTES:
        print(f"{len(notes) - _MAX_NOTES:,} more notes on the truth are in --json.")
    print(*notes[-_MAX_NOTES:], "", sep="\n")
    groups = {"all": result} | result["groups"]
    if "harmonic" in result:
        groups["harmonic"] = result["harmonic"]
    group_metrics = metrics | {name: name.upper() for name in AR_METRICS}
    rows = [
        [group_name, size, *format_cells(values, group_metrics)]
        for group_name, group in groups.items()
        for size, values in ({"all": group} | group["sizes"]).items()
    ]
    print_table(["group", "size", *group_metrics.values(), "objects"], rows)
    print()
    print_table(
        ["class", *header, *(f"AP {size}" for size in protocol["size_names"])],
        [
            [
                name,
                *format_cells(values),
                *(_format_points(size_bin["ap"]) for size_bin in values["sizes"].values()),
            ]
            for name, values in result["per_class"].items()
        ],
    )
    if "curve" in result:
        print()
        rows = [
            [
                point["size"],
                f"{point['median_px']:.0f}",
                *format_cells(point),
                "#" * round(40 * point["ap50"]),
            ]
            for point in result["curve"]
        ]
        print_table(["size (px)", "median", *header, "AP50, 0 to 100"], rows)
    if "errors" in result:
        print("\nAP50 gained by repairing each kind of error alone, and its count:")
        _print_by_size(
            result["errors"],
            ["group", "error"],
            lambda row: f"{_format_points(row['ap50_lost'])} ({row['count']:,})",
        )
    if check := result.get("cross_check"):
        values = ", ".join(f"{title} {100 * check[key]:.4f}" for key, title in metrics.items())
        print(
            f"\n{check['peer']}: {values}. "
            f"The largest difference from fsodbench is {check['max_difference']:.1e}."
        )


@app.command("import")
def import_runs(
    study: Annotated[str, typer.Argument(help="A study that has been run, or its results directory.")],
    detections: Annotated[
        list[Path],
        typer.Argument(
            help="Formats as for `score`. One path with {shots} and {seed}, or one for each seed."
        ),
    ],
    label: Annotated[str, typer.Option(help="The method's name in tables.")],
    shots: Annotated[
        Text,
        typer.Option(
            metavar="K,...", help="The shot counts of the lists it trained on. Default: the study's."
        ),
    ] = None,
    seed: Annotated[
        Text,
        typer.Option(
            "--seed", "--seeds", metavar="N,...", help="The seeds of those lists. Default: the study's."
        ),
    ] = None,
    split: Annotated[Text, typer.Option(help="The class split, if the study has several.")] = None,
    base_seed: Annotated[int, typer.Option(min=0, help="Which of the tool's base trainings it used.")] = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier import.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Add another tool's detections to a study as a method."""
    scores = import_detections(
        study,
        detections,
        label=label,
        shots=None if shots is None else list(map(_parse_shots, split_items(shots))),
        seed=None if seed is None else list(map(_parse_seed, split_items(seed))),
        split=split,
        base_seed=base_seed,
        overwrite=overwrite,
    )
    print_reader_notes(scores.attrs["notes"], as_json)
    if as_json:
        print_json(_to_records(scores))
    else:
        for (shot_count, run_seed), path in scores.attrs["paths"].items():
            print(f"Imported {label} at shots {shot_count}, seed {run_seed}, from {path}.")
        print("\nMeans over these seeds:" if scores["seed"].nunique() > 1 else "")
        keys = ["shots", "group", "metric"]
        means = scores.groupby([*keys, "size"], sort=False)["value"].mean().reset_index()
        _print_by_size(_to_records(means), keys, lambda row: _format_points(row["value"]))


def _parse_shots(text: str) -> Any:
    count = _parse_count("--shots", text, "all", minimum=0)
    return "all" if count is None else count


def _parse_seed(text: str) -> int:
    if not text.isdecimal():
        raise UserError(f"--seed must be a non-negative integer, not {text!r}.")
    return int(text)


@app.command("compare")
def compare_methods(
    study: Annotated[
        str, typer.Argument(metavar="STUDY_OR_TRUTH", help="A study, its directory, or ground truth.")
    ],
    method: Annotated[str, typer.Argument(metavar="A", help="A method, or a detection file.")],
    baseline: Annotated[str, typer.Argument(metavar="B", help="What to subtract from A.")],
    metric: Metric = "ap50",
    against: Annotated[Text, typer.Option(metavar="STUDY", help="Take B from another study.")] = None,
    combined: Annotated[
        bool, typer.Option("--combined", help="Compare all classes, and the harmonic mean of base and novel.")
    ] = False,
    margin: Annotated[
        float | None,
        typer.Option(metavar="POINTS", help="Also test that the difference is within this many points."),
    ] = None,
    rule: Rule = None,
    max_detections: MaxDetections = None,
    sizes: Sizes = None,
    size_rule: SizeRule = None,
    novel: Novel = None,
    subset: Subset = None,
    as_json: JsonFlag = False,
) -> None:
    """Test the paired difference between A and B, by object size."""
    scoring = collect_scoring_options(rule, max_detections, sizes, size_rule, novel, subset)
    has_file_argument = Path(study).is_file() or Path(method).exists() or Path(baseline).exists()
    compares_files = has_file_argument and against is None and not is_study(study)
    fraction = None if margin is None else margin / 100
    if compares_files:
        differences = compare_files(
            study, method, baseline, metric=metric, combined=combined, margin=fraction, **scoring
        )
        print_reader_notes(differences.attrs["notes"], as_json)
        rows = _to_records(differences)
    else:
        reject_scoring_options(scoring)
        rows = _to_records(
            compare(
                study, method, baseline, metric=metric, against=against, combined=combined, margin=fraction
            )
        )
    if as_json:
        print_json(rows)
        return
    print(f"{method} minus {baseline}, in points of {metric.upper()}\n")
    table = [
        {key: row[key] for key in ("split", "shots", "group", "size") if row[key] is not None}
        | {
            "objects": _format_object_count(row["objects"]),
            "difference": _format_points(row["difference"], "+"),
        }
        | {
            "95% interval": " to ".join(
                filter(None, [_format_points(row[end], "+") for end in ("low", "high")])
            )
        }
        | ({} if compares_files else {"seeds won": f"{row['seeds_won']} of {row['seeds']}"})
        | {
            "p (Holm)": "" if row["p_holm"] is None else f"{row['p_holm']:.3f}",
            "verdict": _format_verdict(row),
        }
        for row in rows
    ]
    print_table(list(table[0]), [list(row.values()) for row in table])


def _format_verdict(row: Row) -> str:
    if row["verdict"] == EQUIVALENT:
        return f"{describe_equivalence(row['margin'])} {row['scope']}"
    if row["verdict"] != "unresolved":
        return f"{row['verdict']} {row['scope']}"
    if row["seeds_needed"]:
        return f"unresolved {row['scope']}; about {row['seeds_needed']:.0f} seeds would resolve it"
    if row["p_holm"] is None:
        return "unresolved; " + ("needs a second seed" if row["seeds"] == 1 else "insufficient data")
    return f"unresolved {row['scope']}" + ("; more seeds would not resolve it" if row["seeds"] else "")


@app.command("rescore")
def rescore_detections(
    study: Annotated[
        str, typer.Argument(metavar="STUDY_OR_TRUTH", help="A study, its directory, or ground truth.")
    ],
    detections: Annotated[Path | None, typer.Argument(help="With ground truth: the detections.")] = None,
    methods: Annotated[Text, typer.Option(metavar="A,B", help="Only these methods of the study.")] = None,
    metric: Metric = "ap50",
    rule: Rule = None,
    max_detections: MaxDetections = None,
    sizes: Sizes = None,
    size_rule: SizeRule = None,
    novel: Novel = None,
    subset: Subset = None,
    as_json: JsonFlag = False,
) -> None:
    """Score the same detections under each convention."""
    check_metric(metric)
    scoring = collect_scoring_options(rule, max_detections, sizes, size_rule, novel, subset)
    if detections is None:
        reject_scoring_options(scoring)
        table = rescore(study, split_items(methods or ""))
    elif methods:
        raise UserError("--methods selects among a study's methods; omit it with a detection file.")
    else:
        table = rescore_files(study, detections, **scoring)
        print_reader_notes(table.attrs["notes"], as_json)
    rows = _to_records(table[table["metric"] == metric])
    if as_json:
        print_json(rows)
        return
    print(
        f"{metric.upper()} under each convention, and its change. A row marked `error` is no valid score.\n"
    )
    keys = [
        key for key in ("method", "split", "shots", "seeds", "group", "convention") if key in table.columns
    ]
    _print_by_size(
        rows, keys, lambda row: f"{_format_points(row['value'])} ({_format_points(row['change'], '+')})"
    )


def collect_scoring_options(
    rule: Text, max_detections: Text, sizes: Text, size_rule: Text, novel: Text, subset: Text
) -> Row:
    """The fields of `ScoringOptions` that were given."""
    options = {
        "rule": rule,
        "sizes": sizes,
        "size_rule": size_rule,
        "novel": novel and parse_class_names(novel),
        "subset": subset,
    }
    scoring: Row = {key: value for key, value in options.items() if value is not None}
    return (
        scoring
        if max_detections is None
        else scoring | {"max_detections": _parse_count("--max-detections", max_detections, "none")}
    )


def reject_scoring_options(scoring: Row) -> None:
    for key in scoring:
        raise UserError(f"--{key.replace('_', '-')} is for detection files; a study has its own protocol.")


def print_reader_notes(notes: list[str], as_json: bool) -> None:
    """Print the last notes, where those on detection files are. With `as_json` they go to standard error."""
    lines = notes[-2 * _MAX_NOTES :]
    if omitted_count := len(notes) - len(lines):
        lines.insert(0, f"{omitted_count:,} more notes on the truth are in `score --json`.")
    for line in lines:
        typer.echo(line, err=as_json)


def _parse_count(option: str, text: str, keyword: str, minimum: int = 1) -> int | None:
    """An integer of at least `minimum` (0 or 1), or None if `text` is `keyword`."""
    if text.strip().lower() == keyword:
        return None
    if not text.strip().isdecimal() or not minimum <= int(text) < 2**31:
        sign = "positive" if minimum else "non-negative"
        raise UserError(f"{option} must be a {sign} integer or `{keyword}`, not {text!r}.")
    return int(text)


def _to_records(frame: Any) -> list[Row]:
    return list(frame.astype(object).where(frame.notna(), None).to_dict("records"))


def _format_points(value: float | None, sign: str = "") -> str:
    return "" if value is None or value != value else f"{100 * value:{sign}z.1f}"


def _format_object_count(count: int) -> str:
    return f"{count:,} (too few)" if 0 < count < MIN_OBJECTS else f"{count:,}"


def _print_by_size(rows: Iterable[Row], keys: list[str], format_cell: Callable[[Row], str]) -> None:
    """One line for each value of `keys`, and one column for each size."""
    lines: dict[tuple[Any, ...], dict[str, str]] = {}
    for row in rows:
        text = format_cell(row)
        lines.setdefault(tuple(row[key] for key in keys), {})[row["size"]] = (
            "" if text == " ()" else text.strip()
        )
    print_table(
        [*keys, *next(iter(lines.values()))], [[*key, *cells.values()] for key, cells in lines.items()]
    )
