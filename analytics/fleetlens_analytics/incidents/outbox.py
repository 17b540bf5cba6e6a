"""What each destination is owed.

That is the difference between an incident and the last thing in the outbox about it, and a
notification's id follows from what it says. So a crash, a repeat or a second copy of the job can
neither skip a notification nor give it a second id.
"""

import copy
from collections.abc import Iterable, Mapping, Sequence

from fleetlens_analytics.incidents.claims import stable_id
from fleetlens_analytics.incidents.limits import Limits
from fleetlens_analytics.incidents.reads import earlier_occurrences
from fleetlens_analytics.incidents.routing import takes
from fleetlens_core.clock import MINUTE, SECOND
from fleetlens_core.model.incident import Action, ActionKind, Incident
from fleetlens_core.model.incident_notification import Announced, Event, Message, Notification
from fleetlens_core.settings.alerts import DestinationSettings
from fleetlens_core.store import Store, in_chunks

# The runs of one burst arrive in several exports. Waiting for them makes the first message the
# only one, with the right severity.
_GATHER = 5 * SECOND
_LONGEST_GATHER = 30 * SECOND  # for a flood that is still growing
_ESCALATION_WAIT = 5 * MINUTE
_ACTIONS_BEHIND = {
    Event.ACKNOWLEDGED: (ActionKind.ACKNOWLEDGE,),
    Event.RESOLVED: (ActionKind.CLOSE, ActionKind.ACCEPT),
}


class Outbox:
    """Serves one pass. `load`, `offer` each incident, then write `owed`."""

    def __init__(
        self,
        destinations: Mapping[str, DestinationSettings],
        store: Store,
        limits: Limits,
        actions: Mapping[str, Sequence[Action]],
        now: int,
    ) -> None:
        self._destinations = destinations
        self._store = store
        self._limits = limits
        self._actions = actions
        self._now = now
        self._last: dict[tuple[str, str], Notification] = {}
        self._earlier_notes: dict[str, str] = {}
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
        self, incident: Incident, silenced_until: int, parts: Mapping[str, Incident] | None = None
    ) -> list[int]:
        """Add the notifications that are due, and return when the others will be.

        A flood comes with its `parts`: what each destination is to hear of it.
        """
        later = []
        for name in self._destinations:
            part = (parts or {}).get(name)
            if incident.is_flood and not part and incident.ended_at is None:
                continue
            if due := self._offer_to(name, part or incident, silenced_until):
                later.append(due)
        return later

    def _offer_to(self, name: str, incident: Incident, silenced_until: int) -> int | None:
        while True:
            event, due = self._next(incident, name)
            if event is None:
                return None
            if event in (Event.OPENED, Event.ESCALATED):
                due = max(due, silenced_until)
            if due > self._now:
                return due
            if not incident.is_flood:
                if event is Event.OPENED and not self._limits.admit(incident, name):
                    return None
                if event is Event.ESCALATED:
                    self._limits.count_escalation(incident, name)
            self._add(incident, name, event)

    def _next(self, incident: Incident, name: str) -> tuple[Event | None, int]:
        last, now = self._last.get((incident.id, name)), self._now
        if last and last.event is Event.RESOLVED:
            return None, now
        if incident.ended_at is not None:
            return Event.RESOLVED if last else None, now
        if last is None and incident.is_flood:
            return Event.OPENED, min(incident.last_seen + _GATHER, incident.opened_at + _LONGEST_GATHER)
        if last is None:
            wanted = incident.active and takes(self._destinations[name], incident)
            return Event.OPENED if wanted else None, incident.opened_at + _GATHER
        if last.event is not Event.ACKNOWLEDGED and any(
            action.kind is ActionKind.ACKNOWLEDGE and action.created_at >= last.created_at
            for action in self._actions.get(incident.id, ())
        ):
            return Event.ACKNOWLEDGED, now
        if incident.active and incident.severity.rank > last.message.announced.severity.rank:
            # The last message was only a warning because live runs were taken for old ones.
            turned_live = last.message.incident.late and not incident.late
            return Event.ESCALATED, now if turned_live else last.created_at + _ESCALATION_WAIT
        return None, now

    def _earlier_note(self, incident: Incident) -> str:
        if incident.id not in self._earlier_notes:
            oldest_first = reversed(earlier_occurrences(self._store, incident))
            self._earlier_notes[incident.id] = _last_note(a for view in oldest_first for a in view.actions)
        return self._earlier_notes[incident.id]

    def _add(self, incident: Incident, name: str, event: Event) -> None:
        last = self._last.get((incident.id, name))
        before = last.message.announced if last else None
        current = Announced(
            severity=incident.severity, agent=incident.agent, environment=incident.environment
        )
        announced = current if before is None or event is Event.ESCALATED else before
        kinds = _ACTIONS_BEHIND.get(event, ())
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
                note=_last_note(each for each in self._actions.get(incident.id, ()) if each.kind in kinds),
                earlier_note=self._earlier_note(incident),
            ),
            created_at=self._now,
        )
        self._last[incident.id, name] = notification
        self.owed.append(notification)


def _last_note(actions: Iterable[Action]) -> str:
    return next((action.note for action in reversed(list(actions)) if action.note), "")
