# TEMP-ALIAS
# ruff: noqa
from fleetlens_analytics.incidents.job import Incidents as Incidents
