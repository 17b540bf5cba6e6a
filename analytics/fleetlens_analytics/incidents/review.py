"""One pass over the incidents: file the new claims, rate, notify, and end what is over.

A pass starts from the store, not from memory, so two copies of the job build on each other's work.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import msgspec

from fleetlens_analytics.incidents import members
from fleetlens_analytics.incidents.actions import apply_actions, read_actions
from fleetlens_analytics.incidents.changes import announce
from fleetlens_analytics.incidents.claims import Claim
from fleetlens_analytics.incidents.ending import Endings
from fleetlens_analytics.incidents.grouping import Grouping, overflowed
from fleetlens_analytics.incidents.outbox import Outbox
from fleetlens_analytics.incidents.rating import Rater
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_analytics.incidents.stops import Stops
from fleetlens_analytics.incidents.traffic import Traffic
from fleetlens_core.clock import HOUR, nanoseconds
from fleetlens_core.rows.incident import Action, Incident
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store, in_chunks

# Set in the version of an incident that has ended, so that a copy which knows less cannot reopen it.
_ENDED = 1 << 48
_MOST_OPEN = 20_000


@dataclass(frozen=True)
class Outlook:
    due: int | None
    """When another pass is needed even if nothing arrives."""
    awaits_runs: bool
    """Whether an incident is quiet, and only lacks a sign of recovery."""
    looked: bool
    """Whether this pass looked for one."""


class Reviewer:
    def __init__(self, settings: AlertSettings, store: Store, traffic: Traffic, stops: Stops) -> None:
        self._store = store
        self._closing_grace = nanoseconds(settings.resolve_after)
        self._notifies = bool(settings.destinations)
        self._rater = Rater(settings, store, traffic)
        self._endings = Endings(settings, store, stops)
        self._outbox = Outbox(settings.named_destinations(), store)

    def review(self, claims: Sequence[Claim], acted_on: Iterable[str], now: int, *, ends: bool) -> Outlook:
        """`ends` says whether to look for recoveries, which is pointless until new runs are counted."""
        known = members.known(self._store, [claim.member.finding_id for claim in claims])
        causes = {each.cause for claim in claims for each in (claim, overflowed(claim))}
        loaded = self._load({*acted_on, *(member.incident_id for member in known.values())}, causes)
        stored = {key: msgspec.json.encode(incident) for key, incident in loaded.items()}
        actions = read_actions(self._store, {*loaded, *(each.previous_id for each in loaded.values())})
        for incident in loaded.values():
            apply_actions(incident, actions.get(incident.id, ()))

        grouping = Grouping(loaded.values(), now, self._closing_grace)
        placed = [m for claim in claims if (m := grouping.place(claim, known.get(claim.member.finding_id)))]
        self._store.insert("incident_findings", placed)
        for key, tally in members.tally(self._store, {m.incident_id for m in placed}, now).items():
            self._rater.rate(grouping.incidents[key], tally, now)

        incidents = grouping.incidents.values()
        outlook = self._advance(incidents, actions, now, ends=ends)
        self._save([each for each in incidents if msgspec.json.encode(each) != stored.get(each.id)])
        return outlook

    def _advance(
        self, incidents: Collection[Incident], actions: dict[str, list[Action]], now: int, *, ends: bool
    ) -> Outlook:
        self._outbox.load([incident.id for incident in incidents])
        silences = active_silences(self._store) if self._notifies and incidents else []
        times, awaits_runs = [], False
        for incident in sorted(incidents, key=lambda each: (-each.severity.rank, each.opened_at)):
            # Offered before it can end, so that one which came and went during a restart is still told.
            times += self._outbox.offer(incident, actions, silenced_until(incident, silences) or 0, now)
            if incident.ended_at is not None or (earliest := self._endings.earliest(incident)) is None:
                continue
            if earliest > now:
                times.append(earliest)
                continue
            if ends or incident.background:
                self._endings.conclude(incident, now)
            if incident.ended_at is None:
                awaits_runs = True
                times.append(max(self._endings.lapses_at(incident), now + HOUR))
            else:
                self._outbox.offer(incident, actions, 0, now)
        return Outlook(min(times, default=None), awaits_runs, looked=ends)

    def _save(self, changed: list[Incident]) -> None:
        """The outbox goes first: an incident that has ended is never looked at again."""
        for incident in changed:
            incident.version = (incident.version + 1) | (0 if incident.ended_at is None else _ENDED)
        try:
            self._store.insert("notifications", self._outbox.owed)
            self._store.insert("incidents", changed)
        finally:
            if self._outbox.owed:
                announce(self._store, "notifications")

    def _load(self, ids: set[str], causes: set[str]) -> dict[str, Incident]:
        found = self._store.select(
            Incident,
            f"FROM incidents FINAL WHERE ended_at IS NULL ORDER BY opened_at DESC LIMIT {_MOST_OPEN}",
        )
        for chunk in in_chunks(ids - {incident.id for incident in found}):
            found += self._store.select(
                Incident, "FROM incidents FINAL WHERE id IN {ids:Array(String)}", {"ids": chunk}
            )
        for chunk in in_chunks(causes):
            found += self._store.select(
                Incident,
                "FROM incidents FINAL WHERE cause IN {causes:Array(String)}"
                " ORDER BY sequence DESC LIMIT 1 BY cause, service, agent, environment",
                {"causes": chunk},
            )
        return {incident.id: incident for incident in found}
