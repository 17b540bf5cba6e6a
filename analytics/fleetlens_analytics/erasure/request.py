"""# TEMP-ALIAS"""

from fleetlens_analytics.erasure.job import TRACES_PER_ROUND, request_erasure, run_round
from fleetlens_core.model.erasure import Erasure, Target
from fleetlens_core.queries.erasures import find_erasure

__all__ = ["TRACES_PER_ROUND", "Erasure", "Target", "find_erasure", "request_erasure", "run_round"]
