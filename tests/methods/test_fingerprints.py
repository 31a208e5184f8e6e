import pytest
from fingerprints import CASES, compute_fingerprint, has_same_numbers, needs_revision, read_fingerprints

from fsodbench.methods.zoo.frw import Reweight

REFRESH_HINT = "run `python tests/fingerprints.py`"


@pytest.mark.parametrize("case", CASES)
def test_losses_and_scores_match_pinned_fingerprint(case):
    pinned = read_fingerprints().get(case)
    current = compute_fingerprint(case)
    assert pinned, f"This method is new: {REFRESH_HINT}."
    assert not needs_revision(pinned, current), (
        f"Increment `revision` on the part that changed, then {REFRESH_HINT}."
    )
    assert has_same_numbers(pinned, current), f"Its revision or settings changed: {REFRESH_HINT}."


def test_two_percent_change_requires_a_new_revision(monkeypatch):
    pinned = compute_fingerprint("frw/tiny")
    forward = Reweight.forward
    monkeypatch.setattr(Reweight, "forward", lambda *inputs: [1.02 * x for x in forward(*inputs)])
    assert needs_revision(pinned, compute_fingerprint("frw/tiny"))
    monkeypatch.setattr(Reweight, "revision", Reweight.revision + 1)
    assert not needs_revision(pinned, compute_fingerprint("frw/tiny"))
