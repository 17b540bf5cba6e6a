"""Spans and log events in any convention, reduced to steps and scores."""

from fleetlens_collector.normalising.normaliser import Normalised, Normaliser

__all__ = ["Normalised", "Normaliser"]
