# TEMP-ALIAS
# ruff: noqa
from fleetlens_analytics.alerts.notifier import silenced_notifications
from fleetlens_core.queries.delivery_attempts import by_notification
from fleetlens_core.queries.notifications import newest

silenced, read_attempts, list_deliveries = silenced_notifications, by_notification, newest
