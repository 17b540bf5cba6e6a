"""# TEMP-ALIAS"""

from fleetlens_core.queries.steps import steps_of_runs as steps
from fleetlens_core.queries.summaries import read_summaries as summaries
from fleetlens_core.queries.trace_index import first_seen_times as first_seen
from fleetlens_core.queries.verdicts import read_verdicts as verdicts

__all__ = ["first_seen", "steps", "summaries", "verdicts"]
