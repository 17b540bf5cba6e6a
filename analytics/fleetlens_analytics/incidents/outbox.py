"""Decides which notifications each destination should get, and when.

The next notification is worked out by comparing an incident with the last notification that was stored for
it. A notification's id is a hash of its incident, destination and event. So a crash, a repeated tick or a
second copy of the job can neither skip a notification nor store it under two ids.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

import msgspec

from fleetlens_analytics.incidents.rate_limits import RateLimiter
from fleetlens_analytics.incidents.reads import earlier_occurrences
from fleetlens_analytics.incidents.stages import WARNS_OF
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.incident import Action, ActionKind, Incident, stable_id
from fleetlens_core.model.notification import AlertLabels, Event, Message, Notification
from fleetlens_core.queries import notifications
from fleetlens_core.settings.alerts import DestinationSettings
from fleetlens_core.store import Store

# The runs of one burst arrive in several exports. Waiting for all of them gives the first notification the
# right severity, so that no escalation has to follow it.
_OPENING_DELAY = 5 * SECOND
_MAX_OPENING_DELAY = 30 * SECOND  # for a flood summary that is still growing
_ESCALATION_DELAY = 5 * MINUTE  # counted from the previous notification
_ACTIONS_THAT_CAUSE = {
    Event.ACKNOWLEDGED: (ActionKind.ACKNOWLEDGE,),
    Event.RESOLVED: (ActionKind.CLOSE, ActionKind.ACCEPT),
}


class Outbox:
    """Builds the notifications of one update. Call `load`, `queue` each incident, then store `queued`."""

    def __init__(
        self,
        destinations: Mapping[str, DestinationSettings],
        store: Store,
        rate_limiter: RateLimiter,
        actions: Mapping[str, Sequence[Action]],
        now: int,
    ) -> None:
        self.queued: list[Notification] = []
        self._destinations = destinations
        self._store = store
        self._rate_limiter = rate_limiter
        self._actions = actions
        self._now = now
        self._last: dict[tuple[str, str], Notification] = {}  # by incident id and destination
        self._earlier_notes: dict[str, str] = {}  # what operators wrote on earlier occurrences, by incident

    def load(self, incident_ids: Iterable[str]) -> None:
        """Read the incidents' last notifications, and start with an empty `queued`."""
        last = notifications.last_for_each_destination(
            self._store, incident_ids if self._destinations else ()
        )
        self._last = {(each.incident_id, each.destination): each for each in last}
        self.queued = []

    def queue(
        self, incident: Incident, silenced_until: int, by_destination: Mapping[str, Incident] | None = None
    ) -> list[int]:
        """Queue the incident's notifications that are due. Return the times at which others will be due.

        For a flood summary, `by_destination` holds the version of it that each destination should get.
        """
        due_times = []
        for destination in self._destinations:
            own_version = (by_destination or {}).get(destination)
            if incident.is_flood and not own_version and incident.ended_at is None:
                continue
            if due := self._queue_for(destination, own_version or incident, silenced_until):
                due_times.append(due)
        return due_times

    def _queue_for(self, destination: str, incident: Incident, silenced_until: int) -> int | None:
        while True:
            event, due = self._next_event(incident, destination)
            if event is None:
                return None
            if event in (Event.OPENED, Event.ESCALATED):
                due = max(due, silenced_until)
            if due > self._now:
                return due
            if not incident.is_flood:
                if event is Event.OPENED and not self._rate_limiter.allow(incident, destination):
                    return None
                if event is Event.ESCALATED:
                    self._rate_limiter.count_escalation(incident, destination)
            self._add(incident, destination, event)

    def _next_event(self, incident: Incident, destination: str) -> tuple[Event | None, int]:
        """Return the event that the destination should get next, if any, and when it is due."""
        last, now = self._last.get((incident.id, destination)), self._now
        if last and last.event is Event.RESOLVED:
            return None, now
        if incident.ended_at is not None:
            return Event.RESOLVED if last else None, now
        if last is None and incident.is_flood:
            due = min(incident.last_seen + _OPENING_DELAY, incident.opened_at + _MAX_OPENING_DELAY)
            return Event.OPENED, due
        if last is None:
            wanted = incident.active and _is_routed_to(self._destinations[destination], incident)
            return Event.OPENED if wanted else None, incident.opened_at + _OPENING_DELAY
        if last.event is not Event.ACKNOWLEDGED and any(
            action.kind is ActionKind.ACKNOWLEDGE
            and action.created_at >= last.created_at
            and incident.belongs_to(action.within)
            for action in self._actions.get(incident.id, ())
        ):
            return Event.ACKNOWLEDGED, now
        announced = _announced(last)
        came_true = incident.kind != announced.kind and incident.kind not in WARNS_OF
        if incident.active and (came_true or incident.severity.rank > announced.severity.rank):
            # Do not wait if the last alert was only a warning because live runs looked like a backfill.
            turned_out_live = last.message.incident.late and not incident.late
            return Event.ESCALATED, now if turned_out_live else last.created_at + _ESCALATION_DELAY
        return None, now

    def _add(self, incident: Incident, destination: str, event: Event) -> None:
        last = self._last.get((incident.id, destination))
        labels = old_labels = _announced(last) if last else None
        if labels is None or event is Event.ESCALATED:
            labels = AlertLabels(
                severity=incident.severity,
                agent=incident.agent,
                environment=incident.environment,
                kind=incident.kind,
            )
        # An incident opens and resolves once, but it can escalate and be acknowledged at each level.
        level = "" if event in (Event.OPENED, Event.RESOLVED) else f"{labels.severity} {labels.kind}"
        causes = _ACTIONS_THAT_CAUSE.get(event, ())
        notification = Notification(
            id=f"msg_{stable_id(incident.id, destination, event, level)}",
            incident_id=incident.id,
            destination=destination,
            event=event,
            sequence=last.sequence + 1 if last else 1,
            message=Message(
                incident=copy.deepcopy(incident),
                announced=labels,
                replaces=old_labels if event is Event.ESCALATED else None,
                note=_last_note([each for each in self._actions.get(incident.id, ()) if each.kind in causes]),
                earlier_note=self._earlier_note(incident),
            ),
            created_at=self._now,
        )
        self._last[incident.id, destination] = notification
        self.queued.append(notification)

    def _earlier_note(self, incident: Incident) -> str:
        if incident.id not in self._earlier_notes:
            oldest_first = reversed(earlier_occurrences(self._store, incident))
            actions = [action for view in oldest_first for action in view.actions]
            self._earlier_notes[incident.id] = _last_note(actions)
        return self._earlier_notes[incident.id]


def _announced(last: Notification) -> AlertLabels:
    labels = last.message.announced
    return msgspec.structs.replace(labels, kind=labels.kind or last.message.incident.kind)


def _last_note(actions: Sequence[Action]) -> str:
    return next((action.note for action in reversed(actions) if action.note), "")


# Routing


def accepts_kind_and_severity(destination: DestinationSettings, incident: Incident) -> bool:
    accepts_kind = not destination.kinds or not {incident.kind, *incident.kinds}.isdisjoint(destination.kinds)
    return accepts_kind and incident.severity.rank >= destination.min_severity.rank


def agents_needed_for_routing(
    destinations: Iterable[DestinationSettings], agents: Sequence[str]
) -> list[str]:
    """Return, for each destination that filters by agent, the first of `agents` that passes its filter."""
    first_matches = (
        next((agent for agent in agents if _any_match([agent], destination.agents)), None)
        for destination in destinations
        if destination.agents
    )
    return [agent for agent in first_matches if agent]


def _is_routed_to(destination: DestinationSettings, incident: Incident) -> bool:
    """Apply the destination's filters. A cohort that spans agents or environments matches all of them."""
    spans_agents = not incident.agent and not incident.agents
    spans_environments = bool(incident.cohort or incident.metric) and not incident.environment
    return (
        accepts_kind_and_severity(destination, incident)
        and (spans_agents or _any_match([incident.agent, *incident.agents], destination.agents))
        and (spans_environments or _any_match([incident.environment], destination.environments))
    )


def _any_match(names: Sequence[str], patterns: Sequence[str]) -> bool:
    return not patterns or any(
        name == pattern or fnmatchcase(name, pattern) for name in names for pattern in patterns
    )
