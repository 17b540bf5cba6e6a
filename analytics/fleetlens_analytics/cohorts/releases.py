"""What counts as a release: which dimensions are rolled out, and when one of their values is new."""

import numpy as np

from fleetlens_analytics.statistics import Floats, Ints
from fleetlens_core.clock import DAY
from fleetlens_core.model.dimensions import RELEASE_DIMENSIONS
from fleetlens_core.settings.analytics import CohortSettings

MIN_EARLIER_RUNS = 150
"""A value that appears earlier than this in its agent's runs was probably always there."""
MIN_EVIDENCE_OF_NEW = 11
"""With more than this `evidence_of_new`, a value is certainly new."""
MAX_RELEASE_AGE = 3 * DAY
"""After this, what a release does is normal."""


def is_release_dimension(dimension: str, settings: CohortSettings) -> bool:
    """Return True if the dimension names something that is rolled out, such as a model or a node."""
    listed = (*RELEASE_DIMENSIONS, "node", *settings.release_dimensions)
    return dimension in listed or dimension.endswith("version")


def evidence_of_new(sessions: Ints | int, earlier_runs: Ints | int, runs: int) -> Floats:
    """Return the evidence, in nats, that a value is new, and not a rare one that was always there.

    The value has `sessions`, and `earlier_runs` of all `runs` came before its first. An old value's sessions
    are spread at random, so the chance that all fall so late is (the share of runs since) ** sessions.
    """
    return np.asarray(sessions * -np.log1p(-np.minimum(earlier_runs, runs - 1) / runs), np.float64)
