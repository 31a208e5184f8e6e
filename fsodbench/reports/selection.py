"""The scores that a table or figure for a paper shows, and their layout."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fsodbench.errors import UserError, format_unknown_name
from fsodbench.reports.study import Setting, StudyResults
from fsodbench.reports.sweeps import parse_label

LAYOUTS = ("shots", "sizes", "sweep")
INTERVAL_FORMATS = ("margin", "bounds", "std", "none")


@dataclass(frozen=True, kw_only=True)
class Selection:
    """An empty sequence selects every value."""

    methods: Sequence[str] = ()
    metric: str = "ap50"
    layout: str = "shots"
    group: str = "novel"
    size: str = "all"
    shots: Sequence[int | str] = ()
    splits: Sequence[str] = ()
    setting: str | None = None  # The swept setting of the layout `sweep`.
    interval: str = "margin"

    def validate(self, studies: Sequence[StudyResults]) -> None:
        """Raise `UserError` for a value that none of `studies` has, or that the layout does not use."""
        for name in ("methods", "shots", "splits"):
            if isinstance(value := getattr(self, name), str | int):
                raise UserError(f"`{name}` must be a list, such as [{value!r}].")
        labels = {label for study in studies for label in study.methods}
        checks: list[tuple[str, Sequence[object], Collection[object]]] = [
            ("layout", [self.layout], LAYOUTS),
            ("interval", [self.interval], INTERVAL_FORMATS),
            ("method", self.methods, labels | {parse_label(label)[0] for label in labels}),
            ("metric", [self.metric], {value for study in studies for value in study.metrics}),
            ("group", [self.group], {value for study in studies for value in study.groups}),
            ("size", [self.size], {value for study in studies for value in study.sizes}),
            ("shot count", self.shots, {value for study in studies for value in study.shots}),
            ("split", self.splits, {value for study in studies for value in study.splits}),
        ]
        for kind, values, valid_values in checks:
            valid_names = set(map(str, valid_values))
            for name in map(str, values):
                if name not in valid_names:
                    raise UserError(format_unknown_name(kind, name, valid_names))
        if self.setting is not None and self.layout != "sweep":
            raise UserError(f"`setting` needs the layout 'sweep', not {self.layout!r}.")
        if self.size != "all" and self.layout == "sizes":
            raise UserError(f"The layout 'sizes' shows every size bin; omit size={self.size!r}.")

    def list_methods(self, studies: Sequence[StudyResults]) -> list[str]:
        """Return the labels in the order of `methods`, where a grid's name stands for all its variants.

        By default, every method except the reseeded repeats.
        """
        if not self.methods:
            labels = [
                label for study in studies for label in study.methods if label not in study.info.repeats
            ]
            return list(dict.fromkeys(labels))
        labels = [label for study in studies for label in study.methods]
        includes_variants = self.layout == "sweep"
        selected = (
            label
            for name in self.methods
            for label in labels
            if label == name or (parse_label(label)[0] == name and (includes_variants or name not in labels))
        )
        return list(dict.fromkeys(selected))

    def list_settings(self, study: StudyResults) -> list[Setting]:
        """Return the selected pairs of split and shot count that `study` has."""
        return [
            (split, shots)
            for split, shots in study.settings
            if (not self.splits or split in map(str, self.splits))
            and (not self.shots or str(shots) in map(str, self.shots))
        ]
