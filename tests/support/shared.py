"""Data that lives beside the checkout and is not part of it."""

import pytest

from testkit.datasets import DATA

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="the data sets are not in ../shared/data")


def scenarios():
    """Each framework's scenario folders."""
    return sorted(path.parent for path in DATA.glob("frameworks/*/*/truth.json"))
