"""Names, defaults and digests that stored files depend on, against `stored_names.json`."""

import pytest
from stored_names import COLLECTORS, collect_defaults, list_unsafe_changes, read_pinned_values

REFRESH_HINT = "run `python tests/stored_names.py`"


@pytest.mark.parametrize("section", ["weight_names", "memory_keys", "digests"])
def test_stored_names_match_the_pinned_ones(section):
    assert COLLECTORS[section]() == read_pinned_values()[section], (
        f"Existing models and jobs depend on these values. If they still load, {REFRESH_HINT}."
    )


def test_settings_keep_their_names_and_defaults():
    pinned = read_pinned_values()["settings"]
    current = collect_defaults()
    assert list_unsafe_changes(pinned, current) == []
    assert current == pinned, f"A setting or a revision is new; {REFRESH_HINT}."


@pytest.mark.parametrize(
    ("revision", "defaults", "expected"),
    [
        (1, {"width": 8}, ["The default of rpn.width changed; increment its revision."]),
        (2, {"width": 8}, []),
        (1, {"width": 4, "depth": 1}, []),
        (2, {"channels": 4}, ["rpn.width was removed, but model files store it."]),
    ],
)
def test_refresh_rejects_removed_settings_and_unversioned_defaults(revision, defaults, expected):
    pinned = {"rpn": {"revision": 1, "defaults": {"width": 4}}}
    assert list_unsafe_changes(pinned, {"rpn": {"revision": revision, "defaults": defaults}}) == expected
