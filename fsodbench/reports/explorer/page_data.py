"""The script that holds the page's data. A page opened from a file can load scripts, but cannot fetch."""

import base64
import json
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from fsodbench.analysis.failures.analysis import ErrorAnalysis
from fsodbench.analysis.failures.outcomes import CORNERS, KINDS, OUTCOMES
from fsodbench.reports.explorer.plots import OUTCOME_COLOURS


def encode_page_data(analysis: ErrorAnalysis, has_file: Sequence[bool]) -> bytes:
    """`has_file` tells, for each image, whether the page has a copy of it."""
    truth = analysis.truth
    methods = [
        {
            "name": method,
            "threshold": analysis.thresholds[method],
            "mapKind": output.map_kind,
            "maps": [f"{image}-{label}" for image, label in output.maps],
            "columns": _encode_columns(analysis, method),
        }
        for method, output in analysis.outputs.items()
    ]
    data = {
        "classes": truth.classes,
        "sizes": analysis.convention.bins.names,
        "kinds": KINDS,
        "outcomes": OUTCOMES,
        "colours": [OUTCOME_COLOURS[outcome] for outcome in OUTCOMES],
        "objectCount": len(truth.objects),
        "images": [
            {"name": image.name, "width": image.width, "height": image.height, "hasFile": flag}
            for image, flag in zip(truth.images, has_file, strict=True)
        ],
        "methods": methods,
    }
    return f"const DATA = {json.dumps(data, separators=(',', ':'))};\n".encode()


def _encode_columns(analysis: ErrorAnalysis, method: str) -> dict[str, tuple[str, str]]:
    """A method's rows of `objects`. The objects come first, so all methods give them the same index."""
    rows = analysis.objects[analysis.objects["method"] == method]
    truth = analysis.truth

    def get_codes(column: str, names: Sequence[str]) -> ArrayLike:
        return pd.Index(names).get_indexer(pd.Index(rows[column]))

    detection_boxes = np.vstack([analysis.outputs[method].detections.boxes, np.full(4, np.nan)])
    object_rows = rows.iloc[: len(truth.objects)]
    columns: dict[str, tuple[ArrayLike, str]] = {
        "image": (rows["image_index"], "int32"),
        "object": (rows["object_index"], "int32"),
        "class": (get_codes("class", truth.classes), "int32"),
        "confusedWith": (get_codes("confused_with", truth.classes), "int32"),
        "size": (get_codes("size", analysis.convention.bins.names), "int8"),
        "outcome": (get_codes("outcome", OUTCOMES), "int8"),
        "score": (rows["score"], "float64"),  # Exact, so that the page's filter agrees with one on the CSV.
        "iou": (rows["iou"], "float32"),
        "box": (rows[CORNERS], "float32"),
        "detectionBox": (detection_boxes[object_rows["detection_index"]], "float32"),  # Of objects only.
    }
    return {
        name: (
            dtype,
            base64.b64encode(np.asarray(values, np.dtype(dtype).newbyteorder("<")).tobytes()).decode(),
        )
        for name, (values, dtype) in columns.items()
    }
