"""What each destination is owed.

That is the difference between an incident and the last thing in the outbox about it, and a
notification's id follows from what it says. So a crash, a repeat or a second copy of the job can
neither skip a notification nor give it a second id.
"""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from fleetlens_analytics.incidents.claims import stable_id
from fleetlens_analytics.incidents.routing import takes
from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.rows.incident import Action, ActionKind, Incident
from fleetlens_core.rows.incident_notification import Announced, Event, Message, Notification
from fleetlens_core.settings.alerts import DestinationSettings
from fleetlens_core.store import Store, in_chunks

# The runs of one burst arrive in several exports. Waiting for them makes the first message the
# only one, with the right severity.
_GATHER = 5 * SECOND
_ESCALATION_WAIT = 5 * MINUTE
# Old evidence may be a backfill or a sender's wrong clock, so a little of it is sent and no more.
_LATE_PER_HOUR = 3


class Outbox:
    """`load`, `offer` each incident, then write `owed`."""

    def __init__(self, destinations: Mapping[str, DestinationSettings], store: Store) -> None:
        self._destinations = destinations
        self._store = store
        self._last: dict[tuple[str, str], Notification] = {}
        self._late: dict[str, dict[str, int]] = defaultdict(dict)
        self.owed: list[Notification] = []

    def load(self, incident_ids: Iterable[str]) -> None:
        self._last, self.owed = {}, []
        for ids in in_chunks(incident_ids if self._destinations else ()):
            for each in self._store.select(
                Notification,
                "FROM notifications FINAL WHERE incident_id IN {ids:Array(String)}"
                " ORDER BY event = 'resolved' DESC, sequence DESC LIMIT 1 BY incident_id, destination",
                {"ids": ids},
            ):
                self._last[each.incident_id, each.destination] = each

    def offer(
        self, incident: Incident, actions: Mapping[str, Sequence[Action]], silenced_until: int, now: int
    ) -> list[int]:
        """Add the notifications that are due, and return when the others will be."""
        later = []
        for name in self._destinations:
            while True:
                event, due = self._next(incident, name, actions.get(incident.id, ()), now)
                if event in (Event.OPENED, Event.ESCALATED):
                    due = max(due, silenced_until)
                if event and due > now:
                    later.append(due)
                if (
                    not event
                    or due > now
                    or (event is Event.OPENED and not self._may_open(incident, name, now))
                ):
                    break
                self._add(incident, name, event, actions, now)
        return later

    def _next(
        self, incident: Incident, name: str, actions: Sequence[Action], now: int
    ) -> tuple[Event | None, int]:
        last = self._last.get((incident.id, name))
        if last and last.event is Event.RESOLVED:
            return None, now
        if incident.ended_at is not None:
            return Event.RESOLVED if last else None, now
        if last is None:
            wanted = incident.active and takes(self._destinations[name], incident)
            return Event.OPENED if wanted else None, incident.opened_at + _GATHER
        if last.event is not Event.ACKNOWLEDGED and any(
            action.kind is ActionKind.ACKNOWLEDGE and action.created_at >= last.created_at
            for action in actions
        ):
            return Event.ACKNOWLEDGED, now
        if incident.active and incident.severity.rank > last.message.announced.severity.rank:
            return Event.ESCALATED, last.created_at + _ESCALATION_WAIT
        return None, now

    def _may_open(self, incident: Incident, name: str, now: int) -> bool:
        if not incident.late:
            return True
        sent = self._late[name] = {key: at for key, at in self._late[name].items() if now - at < HOUR}
        if len(sent) < _LATE_PER_HOUR and now - incident.opened_at < HOUR:
            sent[incident.id] = now
        return incident.id in sent

    def _add(
        self, incident: Incident, name: str, event: Event, actions: Mapping[str, Sequence[Action]], now: int
    ) -> None:
        last = self._last.get((incident.id, name))
        before = last.message.announced if last else None
        current = Announced(
            severity=incident.severity, agent=incident.agent, environment=incident.environment
        )
        announced = current if before is None or event is Event.ESCALATED else before
        kind = {Event.ACKNOWLEDGED: ActionKind.ACKNOWLEDGE, Event.RESOLVED: ActionKind.CLOSE}.get(event)
        once = event in (Event.OPENED, Event.RESOLVED)
        notification = Notification(
            id=f"msg_{stable_id(incident.id, name, event, '' if once else announced.severity)}",
            incident_id=incident.id,
            destination=name,
            event=event,
            sequence=last.sequence + 1 if last else 1,
            message=Message(
                incident=copy.deepcopy(incident),
                announced=announced,
                replaces=before if event is Event.ESCALATED else None,
                note=_last_note(each for each in actions.get(incident.id, ()) if each.kind is kind),
                earlier_note=_last_note(actions.get(incident.previous_id, ())),
            ),
            created_at=now,
        )
        self._last[incident.id, name] = notification
        self.owed.append(notification)


def _last_note(actions: Iterable[Action]) -> str:
    return next((action.note for action in reversed(list(actions)) if action.note), "")
