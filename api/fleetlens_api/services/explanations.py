"""Explains an incident."""

from fleetlens_analytics.explanations.explain import explain
from fleetlens_analytics.explanations.report import Explanation
from fleetlens_api.services.incidents import require_incident
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store


def explain_incident(store: Store, settings: Settings, incident_id: str) -> Explanation:
    return explain(store, settings, require_incident(store, settings, incident_id).incident)
