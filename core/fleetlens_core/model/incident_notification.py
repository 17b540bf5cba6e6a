# TEMP-ALIAS
from fleetlens_core.model.notification import AlertLabels as Announced
from fleetlens_core.model.notification import DeliveryAttempt as Attempt
from fleetlens_core.model.notification import DeliveryState, Event, Message, Notification
from fleetlens_core.model.notification import PageDecision as Decision

__all__ = ["Announced", "Attempt", "Decision", "DeliveryState", "Event", "Message", "Notification"]
