# TEMP-ALIAS
from fleetlens_analytics.detectors.context.usage import filled_by

__all__ = ["filled_by"]
