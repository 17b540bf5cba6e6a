"""The `environment_fault` detector, for runs that fail because of a tool, provider or node, not the model.

`blame` assesses each run and records the cause of its failure. The findings come from many runs together:
`job` passes closed runs to `finder`, which uses `rates` to detect a rise and `fault` to follow it until it
ends.
"""

from fleetlens_analytics.detectors.detector import Detector, RateMetric
from fleetlens_analytics.detectors.environment.blame import ENVIRONMENT_FAILURE_RATE, assess
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_core.model.kinds import Kind

DETECTOR = Detector(
    kind=Kind.ENVIRONMENT_FAULT,
    title="The environment is failing runs",
    rate=RateMetric(ENVIRONMENT_FAILURE_RATE, scanned=False, from_findings=False),
    blinded_by=(Gap.UNEXPLAINED_FAILURE, Gap.NO_NODE),
    assess=assess,
)
