# TEMP-ALIAS
from fleetlens_analytics.detectors.environment.job import EnvironmentFaults

__all__ = ["EnvironmentFaults"]
