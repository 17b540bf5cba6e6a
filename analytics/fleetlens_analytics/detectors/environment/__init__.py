"""Failures that are not the model's: whose each one is, and where they gather."""

from fleetlens_analytics.detectors.environment.blame import assess

__all__ = ["assess"]
