"""Reduces texts to digests: all that analytics ever sees of content."""

from fleetlens_collector.digests.digester import Digester
from fleetlens_collector.digests.hashes import exact_hash

__all__ = ["Digester", "exact_hash"]
