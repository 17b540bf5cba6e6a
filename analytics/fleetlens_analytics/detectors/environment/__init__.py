"""Failures that are not the model's: whose each one is, and where they gather."""

from fleetlens_analytics.detectors.detector import Detector, RateMetric
from fleetlens_analytics.detectors.environment.blame import ENVIRONMENT_FAILURE_RATE, assess
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.model.kinds import Kind

DETECTOR = Detector(
    kind=Kind.ENVIRONMENT_FAULT,
    title="The environment is failing runs",
    rate=RateMetric(ENVIRONMENT_FAILURE_RATE, scanned=False, from_findings=False),
    needs=(Gap.UNEXPLAINED_FAILURE, Gap.NO_NODE),
    assess=assess,
)
