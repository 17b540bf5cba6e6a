# TEMP-ALIAS
from fleetlens_analytics.tracker.revision_queue import LONGEST_WAIT as LONGEST_WAIT
