"""Mapping the image ids and file names of a detection file to the truth's images."""

from collections.abc import Callable, Collection
from functools import cached_property

from fsodbench.analysis.readers.detection_rows import Id
from fsodbench.data.files import format_truncated_list
from fsodbench.data.names import fold_case, get_base_name, get_image_stem
from fsodbench.errors import DataError
from fsodbench.types import ImageSet


def normalise_stem(name: str) -> str:
    return fold_case(get_image_stem(get_base_name(name)))


def _normalise_number(name: str) -> str:
    """The stem without leading zeros if it is a number, as Ultralytics writes it in `image_id`."""
    stem = normalise_stem(name)
    return stem.lstrip("0") if stem.isdecimal() else stem


def _format_id(image_id: Id) -> str:
    return str(int(image_id) if isinstance(image_id, float) and image_id.is_integer() else image_id)


def is_file_stem(image_id: Id, file_name: str) -> bool:
    return _normalise_number(_format_id(image_id)) == _normalise_number(file_name)


_NAME_KEYS: tuple[Callable[[str], str], ...] = (str, get_base_name, normalise_stem, _normalise_number)


class ImageIndex:
    """Finds indices into `truth.images`. Use one instance for each detection file or directory."""

    def __init__(self, truth: ImageSet) -> None:
        self._images = truth.images
        self.by_id: dict[Id, int] = {image.id: index for index, image in enumerate(truth.images)}
        for alias, image_id in truth.image_id_aliases.items():
            if image_id in self.by_id:
                self.by_id.setdefault(alias, self.by_id[image_id])
        self._matched_names: dict[int, str] = {}

    @cached_property
    def _by_name_key(self) -> list[dict[str, list[int]]]:
        tables: list[dict[str, list[int]]] = [{} for _ in _NAME_KEYS]
        for key, table in zip(_NAME_KEYS, tables, strict=True):
            for index, image in enumerate(self._images):
                table.setdefault(key(image.name), []).append(index)
        return tables

    def list_candidates(self, name: str, *, is_number: bool = False) -> list[int]:
        """Match `name` exactly, then without directories, then without suffix and case.

        With `is_number`, leading zeros are ignored last.
        """
        keys = _NAME_KEYS if is_number else _NAME_KEYS[:-1]
        matches = (table.get(key(name)) for key, table in zip(keys, self._by_name_key, strict=False))
        return next(filter(None, matches), [])

    def find_by_name(self, name: str, image_id: Id | None = None, *, is_number: bool = False) -> int:
        """`image_id` is used only where the truth repeats `name`, or has no file name for that id."""
        candidates = self.list_candidates(name, is_number=is_number)
        if image_id is not None and (index := self.by_id.get(image_id)) is not None:
            is_unnamed = not candidates and self._images[index].name == str(self._images[index].id)
            if is_unnamed or (index in candidates and not is_file_stem(image_id, name)):
                candidates = [index]
        if len(candidates) > 1:
            names = format_truncated_list(self._images[i].name for i in candidates)
            raise DataError(f"The image {name!r} could be any of {names}.")
        if not candidates:
            raise DataError(f"The truth has no image {name!r}; its first is {self._images[0].name!r}.")
        index = candidates[0]
        if self._matched_names.setdefault(index, name) != name:
            both = " and ".join(map(repr, sorted([name, self._matched_names[index]])))
            raise DataError(f"{both} would both be the truth's {self._images[index].name!r}.")
        return index

    def find_by_id(self, image_id: Id) -> int:
        if image_id not in self.by_id:
            raise DataError(
                f"The truth has no image with the id {image_id!r}; its first is {self._images[0].id!r}."
            )
        return self.by_id[image_id]

    def find_by_stem(self, image_id: Id) -> int:
        """For an `image_id` that is a file's name or stem, or its stem as a number."""
        return self.find_by_name(_format_id(image_id), is_number=True)

    def choose_id_lookup(self, image_ids: Collection[Id], notes: list[str]) -> Callable[[Id], int]:
        """`find_by_id`, or `find_by_stem` if that resolves more of the distinct `image_ids`."""
        by_stem = {
            image_id: self.list_candidates(_format_id(image_id), is_number=True) for image_id in image_ids
        }
        id_count, stem_count = len(by_stem.keys() & self.by_id.keys()), sum(map(bool, by_stem.values()))
        if stem_count > id_count:
            return self.find_by_stem
        if id_count == stem_count == len(by_stem) and any(
            self.by_id[image_id] not in candidates for image_id, candidates in by_stem.items()
        ):
            notes.append(
                "`image_id` was read as the truth's id. If it is the file's stem, as in Ultralytics' output, "
                "add `file_name` to each detection."
            )
        return self.find_by_id
