"""The public shapes. They are written out apart from the rows, so that storage can change under them."""

from fleetlens_api.models.base import Model
from fleetlens_api.models.finding import Finding, finding_model
from fleetlens_api.models.run import Run, run_model

__all__ = ["Finding", "Model", "Run", "finding_model", "run_model"]
