# TEMP-ALIAS
# ruff: noqa
from fleetlens_core.queries.incident_findings import latest_by_finding

known = latest_by_finding
