from fleetlens_core.jobs import JobFactory

JOBS: list[JobFactory] = []
