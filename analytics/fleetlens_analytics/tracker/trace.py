# TEMP-ALIAS
from fleetlens_analytics.runs.trace import Trace as Trace
