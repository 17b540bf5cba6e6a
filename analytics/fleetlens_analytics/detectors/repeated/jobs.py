# TEMP-ALIAS
from fleetlens_analytics.detectors.repeated.job import RepeatedWork

__all__ = ["RepeatedWork"]
