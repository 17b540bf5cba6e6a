"""Data that lives beside the checkout and is not part of it."""

import os
from pathlib import Path

import pytest

DATA = Path(os.environ.get("FLEETLENS_TEST_DATA") or Path(__file__).parents[3] / "shared" / "data")

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the data sets are not in ../shared/data")


def scenarios():
    """Each framework's scenario folders."""
    return sorted(path.parent for path in DATA.glob("frameworks/*/*/truth.json"))
