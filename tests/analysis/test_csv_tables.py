"""Round trips of names and shot counts through CSV files."""

import numpy as np
import pandas as pd
import pytest

from fsodbench.analysis.storage.csv_tables import read_csv, write_csv

NAMES = [
    "NA",
    "1",
    "007",
    "=SUM(A1)",
    "-x",
    "@a",
    " =1",
    "'quoted",
    "<b>",
    "a_b & c",
    'a,"b"\nc',
    "None",
    "é",
]


@pytest.mark.parametrize("names", [NAMES, ["1", "007"], ["NA"], ["True"], ["a\rb"]])
def test_names_round_trip_as_strings_with_formulas_escaped(tmp_path, names):
    frame = pd.DataFrame({"class": names, "split": "1", "value": -0.3, "empty": np.nan})
    write_csv(frame, tmp_path / "t.csv")
    pd.testing.assert_frame_equal(read_csv(tmp_path / "t.csv"), frame, check_exact=True)
    raw_cells = pd.read_csv(tmp_path / "t.csv", dtype=str, keep_default_na=False)["class"]
    assert not any(cell.strip().startswith(tuple("=+-@")) for cell in raw_cells)


@pytest.mark.parametrize(
    ("shots", "text"),
    [
        ([0, 10], "0,0\n10,0\n"),
        ([0, "all"], "0,0\nall,0\n"),
        (["1", "all"], "1,0\nall,0\n"),
        ([np.nan, 5.0], ",0\n5,0\n"),
    ],
)
def test_shots_are_integers_or_all(tmp_path, shots, text):
    write_csv(pd.DataFrame({"shots": shots, "seed": 0}), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "shots,seed\n" + text
    assert all(cell == "all" or isinstance(cell, int) for cell in read_csv(tmp_path / "t.csv").shots.dropna())
