"""Compatibility and normalisation of protocols."""

from dataclasses import replace

import pytest
from detection_cases import PROTOCOL

from fsodbench.errors import UserError


def test_incompatible_protocol_error_names_the_field():
    with pytest.raises(UserError, match="`max_detections` is 100 against None"):
        PROTOCOL.check_compatibility(replace(PROTOCOL, max_detections=None))


def test_a_protocol_records_no_absolute_directory():
    assert replace(PROTOCOL, shot_source="lists in /home/me/tfa").shot_source == "lists in tfa"
