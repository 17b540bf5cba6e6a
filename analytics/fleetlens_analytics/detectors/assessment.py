# TEMP-ALIAS
from fleetlens_analytics.detectors.detector import Assess as Detector
from fleetlens_analytics.detectors.detector import Assessment

__all__ = ["Assessment", "Detector"]
