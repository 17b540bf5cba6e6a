"""The bodies and query parameters of the API's requests and responses.

They are separate from the stored rows in `fleetlens_core.model`, so that storage can change without changing
the API. Class names, field names and docstrings all appear in the OpenAPI document.

Read `base.py` first. The other files are independent: `runs.py`, `traces.py`, `findings.py`, `incidents.py`
and `reports.py`.
"""

from fleetlens_api.models.findings import Finding, finding_model
from fleetlens_api.models.runs import Run, run_model

__all__ = ["Finding", "Run", "finding_model", "run_model"]
