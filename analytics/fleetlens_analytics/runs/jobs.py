"""The fleet-wide jobs that join traces."""

from fleetlens_analytics.runs.links import Linker
from fleetlens_core.jobs import JobFactory

JOBS: list[JobFactory] = [Linker]
