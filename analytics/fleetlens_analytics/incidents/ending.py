"""When an incident is over."""

from fleetlens_analytics.incidents.exposure import all_runs_completed, healthy_run_since
from fleetlens_analytics.incidents.members import RECENT
from fleetlens_analytics.incidents.stops import Stops
from fleetlens_core.clock import DAY, MINUTE, nanoseconds
from fleetlens_core.rows.incident import Incident, IncidentStatus, Resolution, Severity
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store

# Findings that say they are over are given this long to come back.
_HOLD = 5 * MINUTE
# The quiet that resolves an incident doubles with each relapse, up to this many times.
_MOST_DOUBLINGS = 4
# A background is shown as one incident a day, which also bounds the findings that are recounted.
_BACKGROUND_SPAN = DAY
# Longer than a nightly batch stays away, so its next runs decide.
_LAPSE = 2 * DAY


class Endings:
    def __init__(self, settings: AlertSettings, store: Store, stops: Stops) -> None:
        self._resolve_after = nanoseconds(settings.resolve_after)
        self._store = store
        self._stops = stops

    def earliest(self, incident: Incident) -> int | None:
        """When it may end if nothing more happens. None while a finding stands."""
        patience: int = 2 ** min(incident.relapses, _MOST_DOUBLINGS)
        if incident.standing or not incident.impact.findings:
            hold = min(_HOLD, self._resolve_after) * patience
            return None if incident.active else incident.last_seen + hold
        if incident.background:
            shown_only = incident.severity is Severity.INFO
            return incident.opened_at + _BACKGROUND_SPAN if shown_only else incident.last_seen
        return incident.last_seen + self._resolve_after * patience

    def lapses_at(self, incident: Incident) -> int:
        return incident.last_seen + _LAPSE

    def conclude(self, incident: Incident, now: int) -> None:
        """End an incident whose earliest end has come, unless the quiet may be a lack of data."""
        if not incident.impact.findings:
            resolution = Resolution.WITHDRAWN
        elif incident.background:
            resolution = Resolution.BACKGROUND
        elif incident.accepted:
            resolution = Resolution.ACCEPTED
        elif self._stops.hides_recovery(incident, now):
            return
        elif incident.standing or healthy_run_since(self._store, incident, incident.last_seen):
            resolution = Resolution.RECOVERED
        elif now >= self.lapses_at(incident) or self._burst_is_over(incident):
            resolution = Resolution.LAPSED
        else:
            return
        incident.status, incident.resolution, incident.ended_at = IncidentStatus.RESOLVED, resolution, now

    def _burst_is_over(self, incident: Incident) -> bool:
        """A batch that has finished left no silence behind it, and no healthy run need be coming."""
        return self._stops.only_a_burst(incident) and all_runs_completed(
            self._store, incident, incident.opened_at - RECENT
        )
