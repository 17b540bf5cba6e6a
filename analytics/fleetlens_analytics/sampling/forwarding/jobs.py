"""# TEMP-ALIAS"""

from fleetlens_analytics.sampling.forwarding.job import Forwarder

__all__ = ["Forwarder"]
