"""Works out incidents' explanations ahead of their alerts, on a thread of its own.

A new incident's first alert waits five seconds for related findings, and the explanation is worked out
meanwhile. An alert never waits for it: one that is due before the explanation is ready is sent without it.

An escalation is sent at once, so an incident that may still escalate is explained again every few minutes.
"""

import logging
import threading
from dataclasses import dataclass, field

from fleetlens_analytics.explanations.explain import explain
from fleetlens_analytics.explanations.report import Explanation, FixState
from fleetlens_core.clock import HOUR, MINUTE, to_datetime
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.notification import Event, Notification
from fleetlens_core.queries import incidents
from fleetlens_core.queries.incidents import IncidentFilter
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.errors import FencedError
from fleetlens_core.store.feeds import TableFeed

_LOG = logging.getLogger(__name__)

_MAX_AGE = 10 * MINUTE  # older counts would mislead, and older text may have been erased
_AGAIN_AFTER = 4 * MINUTE
_QUIET_AFTER = HOUR  # an incident with no new evidence for this long is not explained again
_MAX_INCIDENTS = 20  # the newest; in a flood, the others get no alert of their own
_MAX_NOTIFICATIONS = 1000
_MAX_RELEASES = 3


@dataclass(frozen=True)
class _Explained:
    at: int = 0
    level: tuple[str, str] = ("", "")
    """The incident's kind and severity at that time."""
    facts: dict[str, str] = field(default_factory=dict)
    """Names and numbers only. Empty if the explanation failed."""
    text: str = ""
    """Content from spans."""


class Explainer:
    """Call `prepare` on each tick. No method raises an error or waits for an explanation."""

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings
        self._store = store
        self._feed = TableFeed(store, incidents.TABLE)
        self._thread: threading.Thread | None = None
        self._ready: dict[str, _Explained] = {}
        """By incident id. Only the thread changes it, by replacing it."""
        self._used: dict[str, _Explained] = {}
        """By notification id, so that a retry says what the first attempt said."""

    @property
    def busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def prepare(self) -> None:
        try:
            if not self.busy and self._feed.poll():
                self._thread = threading.Thread(target=self._explain_due, name="explainer", daemon=True)
                self._feed.commit()
                self._thread.start()
        except FencedError:  # no alert will be sent either
            return
        except Exception as error:
            _LOG.warning("Could not look for incidents to explain: %r", error)

    def facts(self, notification: Notification, *, include_content: bool) -> dict[str, str]:
        """Return the explanation as labelled lines, which are not sanitised yet. Empty if it is not ready."""
        if notification.event not in (Event.OPENED, Event.ESCALATED):
            return {}
        oldest = self._store.clock.now() - _MAX_AGE
        if notification.id not in self._used:
            ready = self._ready.get(notification.incident_id, _Explained())
            fits = ready.at >= oldest and ready.level[0] == notification.message.incident.kind
            self._used[notification.id] = ready if fits else _Explained()
            if len(self._used) > _MAX_NOTIFICATIONS:
                del self._used[next(iter(self._used))]
        used = self._used[notification.id]
        if not used.facts:
            return {}
        text = used.text if include_content and used.at >= oldest else ""
        return {**used.facts, "Shared text": text, "Explained at": f"{to_datetime(used.at):%H:%M:%S} UTC"}

    def _explain_due(self) -> None:
        """Look again after each explanation, so that a new incident does not queue behind known ones."""
        try:
            for _ in range(_MAX_INCIDENTS):
                if not (incident := self._most_urgent()):
                    return
                self._ready = self._ready | {incident.id: self._explain(incident)}
        except FencedError:
            return
        except Exception as error:
            _LOG.warning("Could not look for incidents to explain: %r", error)

    def _most_urgent(self) -> Incident | None:
        now = self._store.clock.now()
        self._ready = {key: each for key, each in self._ready.items() if each.at >= now - _MAX_AGE}
        # A destination that takes only critical incidents gets one at the moment that a warning escalates.
        lowest = min(each.min_severity.rank for each in self._settings.alerts.destinations)
        wanted = IncidentFilter(since=now, severities=list(Severity)[min(lowest, Severity.WARNING.rank) :])
        found = incidents.matching(
            self._store, wanted, {}, limit=_MAX_INCIDENTS, limits=self._settings.queries.limits()
        )
        due = [each for each in found if self._is_due(each, now)]
        return min(due, key=lambda each: (each.id in self._ready, -each.severity.rank), default=None)

    def _is_due(self, incident: Incident, now: int) -> bool:
        if incident.ended_at is not None or incident.last_seen < now - _QUIET_AFTER:
            return False
        if (last := self._ready.get(incident.id)) is None:
            return incident.severity is not Severity.CRITICAL or incident.opened_at >= now - _MAX_AGE
        if last.level != (incident.kind, incident.severity):
            return True
        return incident.severity is not Severity.CRITICAL and last.at <= now - _AGAIN_AFTER

    def _explain(self, incident: Incident) -> _Explained:
        now, level = self._store.clock.now(), (incident.kind, incident.severity)
        try:
            explanation = explain(self._store, self._settings, incident)
        except FencedError:
            raise
        except Exception as error:
            _LOG.warning("Incident %s will be sent without its explanation: %r", incident.id, error)
            return _Explained(now, level)
        causes = explanation.shared.causes if explanation.shared else []
        return _Explained(now, level, _facts(explanation), causes[0].text or "" if causes else "")


def _facts(explanation: Explanation) -> dict[str, str]:
    facts = {}
    earlier = (each for each in explanation.releases or () if not each.after_incident_opened)
    if releases := [each for each in earlier if each.suspected is not False]:
        facts["What changed"] = " ".join(each.summary for each in releases[:_MAX_RELEASES])
    if explanation.affected and explanation.loss and explanation.loss.bad_runs:
        facts["Who is affected"] = explanation.affected.summary
    if explanation.fix and explanation.fix.state is not FixState.NOT_SEEN:
        facts["Since the fix"] = explanation.fix.summary
    if explanation.shared:
        facts["What the bad runs share"] = explanation.shared.summary
    return facts
