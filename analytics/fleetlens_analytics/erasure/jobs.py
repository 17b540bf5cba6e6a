"""# TEMP-ALIAS"""

from fleetlens_analytics.erasure.job import Eraser

__all__ = ["Eraser"]
