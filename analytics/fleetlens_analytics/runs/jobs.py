"""The fleet-wide jobs that join traces."""

from fleetlens_core.jobs import JobFactory

JOBS: list[JobFactory] = []
