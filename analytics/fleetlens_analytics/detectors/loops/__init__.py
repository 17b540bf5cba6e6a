"""Loops: runs that keep going without getting anywhere."""

from fleetlens_analytics.detectors.loops.detector import assess

__all__ = ["assess"]
