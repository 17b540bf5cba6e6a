"""When an incident is over."""

from collections.abc import Sequence

from fleetlens_analytics.incidents.exposure import with_all_runs_completed, with_healthy_run
from fleetlens_analytics.incidents.stops import Stops
from fleetlens_core.clock import DAY, MINUTE, nanoseconds
from fleetlens_core.model.incident import Incident, IncidentStatus, Resolution, Severity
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

    def conclude(self, incidents: Sequence[Incident], now: int) -> None:
        """End incidents whose earliest end has come, unless the quiet may be a lack of data."""
        quiet = []
        for incident in incidents:
            if not incident.impact.findings:
                _resolve(incident, Resolution.WITHDRAWN, now)
            elif incident.background:
                _resolve(incident, Resolution.BACKGROUND, now)
            elif incident.accepted:
                _resolve(incident, Resolution.ACCEPTED, now)
            else:
                quiet.append(incident)
        self._stops.read_histories(quiet)
        quiet = [each for each in quiet if not self._stops.hides_recovery(each, now)]
        healthy = with_healthy_run(self._store, [each for each in quiet if not each.standing])
        for incident in quiet:
            if incident.standing or incident.id in healthy:
                _resolve(incident, Resolution.RECOVERED, now)
            elif now >= self.lapses_at(incident):
                _resolve(incident, Resolution.LAPSED, now)
        # A batch that has finished left no silence behind it, and no healthy run need be coming.
        bursts = [each for each in quiet if each.ended_at is None and self._stops.only_a_burst(each)]
        finished = with_all_runs_completed(self._store, bursts)
        for incident in bursts:
            if incident.id in finished:
                _resolve(incident, Resolution.LAPSED, now)


def _resolve(incident: Incident, resolution: Resolution, now: int) -> None:
    incident.status, incident.resolution, incident.ended_at = IncidentStatus.RESOLVED, resolution, now
