# TEMP-ALIAS
from fleetlens_analytics.detectors.context.usage import Series, thread_series

__all__ = ["Series", "thread_series"]
