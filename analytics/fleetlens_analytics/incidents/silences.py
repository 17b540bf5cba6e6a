# TEMP-ALIAS
# ruff: noqa
from fleetlens_analytics.incidents.actions import add_silence as add_silence
from fleetlens_analytics.incidents.actions import end_silence as end_silence
from fleetlens_analytics.incidents.actions import silenced_until as silenced_until
from fleetlens_core.queries.silences import active

active_silences = active
