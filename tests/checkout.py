"""The root directory of the checkout."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
