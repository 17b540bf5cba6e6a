# TEMP-ALIAS
# ruff: noqa
from fleetlens_analytics.alerts.notifier import Notifier as Notifier
