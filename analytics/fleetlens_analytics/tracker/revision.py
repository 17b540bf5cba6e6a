# TEMP-ALIAS
from fleetlens_analytics.runs.revision import assemble_trace as assemble_trace
from fleetlens_analytics.runs.revision import report_fault as report_fault
