"""A study's test and base sets as COCO files, from which other tools train and predict."""

import msgspec
import numpy as np

from fsodbench.analysis.storage.results import Results
from fsodbench.bench.planning.plan import Plan
from fsodbench.data.files import write_file
from fsodbench.data.sampling.shots import build_labelled_document
from fsodbench.types import ImageSet

SETS_DIRECTORY = "sets"


def write_sets(plan: Plan, results: Results) -> None:
    """Write `splitS-test.json` and, if the split has base classes, `splitS-base.json`.

    Both have the category ids of the shot lists. The base set has no label of a novel class.
    """
    for name, data in plan.data.splits.items():
        documents = {"test": (data.test, data.test)}
        if data.split.base:
            train = data.exported_train
            documents["base"] = (_select_base_images(train.with_classes(data.split.base)), train)
        for subset, (images, all_images) in documents.items():
            document = build_labelled_document(
                images, all_images, {"description": f"{plan.name}, {subset} set"}
            )
            for row in np.flatnonzero(images.objects.difficult).tolist():
                document["annotations"][row]["difficult"] = 1
            path = results.get_write_path(f"{SETS_DIRECTORY}/split{name}-{subset}.json")
            write_file(path, msgspec.json.encode(document))


def _select_base_images(images: ImageSet) -> ImageSet:
    return images.with_images(np.unique(images.objects.image[~images.objects.crowd]))
