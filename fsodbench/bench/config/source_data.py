"""The source dataset of a cross-domain study, on whose base classes the methods' base stages train."""

from pathlib import Path

from fsodbench.bench.config.study import DatasetSpec
from fsodbench.bench.config.study_data import StudyData, open_data
from fsodbench.data.sampling.training_sets import OtherObjects, TrainingSet
from fsodbench.data.validation.leaks import find_leaks
from fsodbench.errors import DataError, StudyError


class SourceData:
    """Opened as a study of that dataset opens it, so that the two share their base training jobs."""

    def __init__(self, spec: DatasetSpec, study_directory: Path) -> None:
        if not (spec.path or spec.scenes):
            raise StudyError(
                f"This study's source is the {spec.name} dataset; give its directory with --source."
            )
        self._data = open_data(spec, study_directory, None, dev=False)
        (self._split,) = self._data.splits.values()
        self._base_sets: dict[OtherObjects, tuple[TrainingSet, str]] = {}
        self.problems = self._data.problems

    def get_base_set(self, other_objects: OtherObjects) -> tuple[TrainingSet, str]:
        """The base training set and its digest."""
        if other_objects not in self._base_sets:
            base = self._split.build_base_set(other_objects)
            self._base_sets[other_objects] = base, self._data.compute_digest(base.images)
        return self._base_sets[other_objects]

    def reject_leaks(self, target: StudyData) -> None:
        """Raise `DataError` if a training image of the source duplicates a test image of `target`."""
        train = self._data.train
        if leaks := find_leaks(train, target.test, self._data.digests | target.digests):
            first = leaks[0]
            raise DataError(
                f"{len(leaks):,} training images of the source duplicate a test image of {target.directory}: "
                f"{train.images[first.train_index].name} {first.relation} "
                f"{target.test.images[first.test_index].name}. Exclude them with `source.train`."
            )
