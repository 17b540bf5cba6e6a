# TEMP-ALIAS
# ruff: noqa
from fleetlens_analytics.health.part_check import PartCheck as PartCheck
