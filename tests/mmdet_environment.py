"""The interpreter with MMDetection that `make test-mmdet` builds."""

import os

from checkout import ROOT

MMDET_PYTHON = os.environ.get("MMDET_PYTHON", str(ROOT / ".venv-mmdet/bin/python"))
