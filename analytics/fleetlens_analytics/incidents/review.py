"""One pass over the incidents: file the new claims, rate, notify, and end what is over.

A pass starts from the store, not from memory, so two copies of the job build on each other's work.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from fleetlens_analytics.incidents import members
from fleetlens_analytics.incidents.actions import apply_actions, read_actions
from fleetlens_analytics.incidents.claims import Claim
from fleetlens_analytics.incidents.ending import Endings
from fleetlens_analytics.incidents.floods import Floods
from fleetlens_analytics.incidents.grouping import Grouping, overflowed
from fleetlens_analytics.incidents.limits import Limits
from fleetlens_analytics.incidents.names import hashed, name_hash
from fleetlens_analytics.incidents.outbox import Outbox
from fleetlens_analytics.incidents.rating import Rater
from fleetlens_analytics.incidents.silences import active_silences, silenced_until
from fleetlens_analytics.incidents.stops import Stops
from fleetlens_analytics.incidents.traffic import Traffic
from fleetlens_core.clock import HOUR, MINUTE, nanoseconds
from fleetlens_core.model.incident import Incident, Silence
from fleetlens_core.settings.alerts import AlertSettings
from fleetlens_core.store import Store, in_chunks

# Set in the version of an incident that has ended, so that a copy which knows less cannot reopen it.
_ENDED = 1 << 48
_MOST_OPEN = 20_000
_CLAIMS_PER_QUERY = 500
# The latest occurrences that the claims can join. Names that no claim has are grouped together, because
# one cause may have had any number of them.
_OWN_SERVICE = f"{hashed('service')} IN {{services:Array(UInt64)}}"
_OWN_AGENT = f"{hashed('agent')} IN {{agents:Array(UInt64)}}"
_OWN_ENVIRONMENT = f"{hashed('environment')} IN {{environments:Array(UInt64)}}"
_OCCURRENCES = f"""
    FROM incidents FINAL WHERE cause IN {{causes:Array(String)}} AND ({_OWN_SERVICE} OR {_OWN_AGENT})
    ORDER BY if({_OWN_SERVICE}, sequence, 0) DESC, opened_at DESC
    LIMIT 1 BY cause, agent = service, if({_OWN_SERVICE}, service, NULL), if({_OWN_AGENT}, agent, NULL),
        if({_OWN_ENVIRONMENT}, environment, NULL)
"""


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
        self._resolve_after = nanoseconds(settings.resolve_after)
        self._destinations = settings.named_destinations()
        self._rater = Rater(settings, store, traffic)
        self._endings = Endings(settings, store, stops)

    def review(self, claims: Sequence[Claim], acted_on: Iterable[str], now: int, *, ends: bool) -> Outlook:
        """`ends` says whether to look for recoveries, which is pointless until new runs are counted."""
        known = members.known(self._store, [claim.member.finding_id for claim in claims])
        loaded = self._load({*acted_on, *(member.incident_id for member in known.values())}, claims)
        stored = {key: msgspec.json.encode(incident) for key, incident in loaded.items()}
        actions = read_actions(self._store, loaded)
        for incident in loaded.values():
            apply_actions(incident, actions.get(incident.id, ()))

        floods = Floods(self._store, [e for e in loaded.values() if e.is_flood], self._resolve_after, now)
        grouping = Grouping([e for e in loaded.values() if not e.is_flood], now, self._resolve_after)
        placed = [m for claim in claims if (m := grouping.place(claim, known.get(claim.member.finding_id)))]
        self._store.insert("incident_findings", placed)
        tallies = members.tally(self._store, {member.incident_id for member in placed}, now)
        self._rater.rate([(grouping.incidents[key], tally) for key, tally in tallies.items()], now)

        incidents = grouping.incidents.values()
        silences = active_silences(self._store) if self._destinations and (incidents or loaded) else []
        limits = Limits(self._destinations, self._store, incidents, floods.flood_for, now)
        outbox = Outbox(self._destinations, self._store, limits, actions, now)
        times, awaits_runs = self._advance(incidents, outbox, silences, now, ends=ends)
        self._store.insert("page_decisions", limits.decided)
        self._save(incidents, stored, outbox)
        # Floods come second, because they are counted from what was just saved.
        times += self._advance_floods(floods, outbox, silences)
        self._save(floods.incidents.values(), stored, outbox)
        if len(loaded) >= _MOST_OPEN:  # older ones get their turn as these end
            times.append(now + MINUTE)
        return Outlook(min(times, default=None), awaits_runs, looked=ends)

    def _advance(
        self,
        incidents: Collection[Incident],
        outbox: Outbox,
        silences: list[Silence],
        now: int,
        *,
        ends: bool,
    ) -> tuple[list[int], bool]:
        """Return the times at which more is due, and whether any incident waits for a healthy run."""
        outbox.load([incident.id for incident in incidents])
        times, quiet = [], []
        for incident in sorted(incidents, key=lambda each: (-each.severity.rank, each.opened_at)):
            # Offered before it can end, so that one which came and went during a restart is still told.
            times += outbox.offer(incident, silenced_until(incident, silences) or 0)
            if incident.ended_at is not None or (earliest := self._endings.earliest(incident)) is None:
                continue
            if earliest > now:
                times.append(earliest)
            else:
                quiet.append(incident)
        self._endings.conclude([each for each in quiet if ends or each.background], now)
        for incident in quiet:
            if incident.ended_at is None:
                times.append(max(self._endings.lapses_at(incident), now + HOUR))
            else:
                outbox.offer(incident, 0)
        return times, any(each.ended_at is None for each in quiet)

    def _advance_floods(self, floods: Floods, outbox: Outbox, silences: list[Silence]) -> list[int]:
        outbox.load(floods.incidents)
        times = []
        for flood in floods.incidents.values():
            parts = floods.recount(flood)
            times += outbox.offer(flood, silenced_until(flood, silences) or 0, parts)
            if flood.ended_at is None and (end := floods.earliest_end(flood)):
                times.append(end)
        return times

    def _save(self, incidents: Iterable[Incident], stored: Mapping[str, bytes], outbox: Outbox) -> None:
        """The outbox goes first: an incident that has ended is never looked at again."""
        changed = [each for each in incidents if msgspec.json.encode(each) != stored.get(each.id)]
        for incident in changed:
            incident.version = (incident.version + 1) | (0 if incident.ended_at is None else _ENDED)
        self._store.insert("notifications", outbox.owed)
        self._store.insert("incidents", changed)

    def _load(self, ids: set[str], claims: Sequence[Claim]) -> dict[str, Incident]:
        found = self._store.select(
            Incident,
            f"FROM incidents FINAL WHERE ended_at IS NULL ORDER BY opened_at DESC LIMIT {_MOST_OPEN}",
        )
        if len(found) == _MOST_OPEN:  # a flood must not push out the incidents that people were told of
            found += self._store.select(
                Incident,
                "FROM incidents FINAL WHERE ended_at IS NULL"
                f" AND id IN (SELECT incident_id FROM notifications)"
                f" ORDER BY opened_at DESC LIMIT {_MOST_OPEN}",
            )
        for chunk in in_chunks(ids - {incident.id for incident in found}):
            found += self._store.select(
                Incident, "FROM incidents FINAL WHERE id IN {ids:Array(String)}", {"ids": chunk}
            )
        signatures = {
            (each.cause, each.service, each.agent, each.member.environment): each for each in claims
        }
        for some in in_chunks(signatures.values(), _CLAIMS_PER_QUERY):
            values = {
                "causes": list({each.cause for claim in some for each in (claim, overflowed(claim))}),
                "services": list({name_hash(claim.service) for claim in some}),
                "agents": list({name_hash(claim.agent) for claim in some}),
                "environments": [name_hash(""), *{name_hash(claim.member.environment) for claim in some}],
            }
            found += self._store.select(Incident, _OCCURRENCES, values)
        return {incident.id: incident for incident in found}
