"""How many incidents a destination is sent singly in an hour.

Every decision is a row in `page_decisions`, and the limits are counted from those rows, so they
outlast a restart. An incident that is held back counts against the limit that held it. That limit
therefore stays full for as long as a flood goes on, and the wider ones stay free for other services.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping

from fleetlens_analytics.incidents.claims import stable_id
from fleetlens_analytics.incidents.names import hashed, name_hash
from fleetlens_analytics.incidents.traffic import HISTORY, SLOT
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.incident import Incident, Severity
from fleetlens_core.model.incident_notification import Decision
from fleetlens_core.settings.alerts import DestinationSettings
from fleetlens_core.store import Store, in_chunks

WINDOW = HOUR

# Old evidence is a backfill or a replay, so a little of it is sent and no more.
_LATE_PER_HOUR = 3
# Limits on new names with ids are counted over a day, so that a slow flood meets them too.
_DAILY = "daily:"
_MOST_WORDS = 8
_WORD = re.compile(r"[^\W_]+")
_ID = re.compile(r".*\d.*|[a-fA-F]{4,}")
# Set in the version, so that an incident which one copy of the job has sent never counts as held.
_SENT = 1 << 63


def _without_ids(name: str) -> list[str]:
    """Return the words of a name, with "*" for each id."""
    words: list[str] = []
    for word in _WORD.findall(name):
        if not _ID.fullmatch(word):
            words.append(word)
        elif words[-1:] != ["*"]:
            words.append("*")
    return words


def _patterns(name: str) -> list[str]:
    """Two names of several words share a pattern if they differ only in their ids and in one word."""
    words = _without_ids(name)[:_MOST_WORDS]
    return [" ".join([*words[:at], "*", *words[at + 1 :]]) for at in range(len(words)) if len(words) > 1]


def _names(incident: Incident) -> list[str]:
    """The first is whose incident it is. One about a cohort or a stop in traffic has no service."""
    return [incident.service or incident.agent, incident.agent, incident.environment]


def _alike_key(incident: Incident, *, known: bool) -> str:
    """Return a key that is the same for incidents which differ only in ids, whatever their kinds."""
    names = [_without_ids(name) for name in _names(incident)]
    if not known and any("*" in words for words in names):
        return _DAILY + stable_id(names)
    details = [incident.subject, *(text for pair in sorted(incident.cohort.items()) for text in pair)]
    return stable_id("alike", known, names, [_without_ids(text) for text in details])


class Limits:
    """Serves one pass. Ask `admit`, then write `decided`."""

    def __init__(
        self,
        destinations: Mapping[str, DestinationSettings],
        store: Store,
        incidents: Collection[Incident],
        flood_for: Callable[[Incident], str],
        now: int,
    ) -> None:
        self._destinations = destinations
        self._store = store
        self._incidents = incidents
        self._flood_for = flood_for
        self._now = now
        self._earlier: set[tuple[str, str, str, bool]] | None = None
        self._sent: set[tuple[str, str]] = set()
        self._used: Counter[tuple[str, str, str]] | None = None
        self._established: set[int] | None = None
        self.decided: list[Decision] = []

    def admit(self, incident: Incident, destination: str) -> bool:
        """Return True if it may be sent singly. One that was held is judged again when its severity rises."""
        earlier = self._read_earlier()
        if (incident.id, destination) in self._sent:
            return True
        if (incident.id, destination, incident.severity, incident.late) in earlier:
            return False
        limits = self._limits(incident, destination)
        full = [key for key, most in limits.items() if self._count(destination, key, incident) >= most]
        # Old evidence has no summary, so a limit that stayed full would hide it for good.
        held_by = [] if incident.late else full[:1]
        self._decide(incident, destination, held_by if full else list(limits), sent=not full)
        return not full

    def count_escalation(self, incident: Incident, destination: str) -> None:
        """An escalation is always sent, and uses up a place at its new severity."""
        self._decide(incident, destination, list(self._limits(incident, destination)), sent=True)

    def _limits(self, incident: Incident, destination: str) -> dict[str, int]:
        """Return the limits that apply, narrowest first, each with its size."""
        if incident.late:
            return {"late": _LATE_PER_HOUR}
        most, names = self._destinations[destination].flood_after, _names(incident)
        # A name that holds an id has no past. So known names, new names in known services and new
        # services each have their own places. One mistake causes several kinds, so new names share theirs.
        has_past = [not name or name_hash(name) in self._read_established() for name in names]
        group = ("known", incident.kind) if all(has_past) else ("new", has_past[0])
        own = stable_id("service", group, names[0])
        limits = {_alike_key(incident, known=all(has_past)): most, own: 2 * most}
        if self._count(destination, own, incident):
            return {**limits, stable_id("further pages", group): 2 * most - 1}
        if not has_past[0]:
            # Two places are left for services that have nothing in common with a flood.
            shared = [*_patterns(names[0]), incident.cause]
            limits |= {stable_id("similar", each): max(most, 2 * most - 2) for each in shared}
        return {**limits, stable_id("services", group): 2 * most}

    def _count(self, destination: str, key: str, incident: Incident) -> int:
        """Milder incidents are left out, so that warnings never hold back a critical one."""
        used, least = self._read_used(), 0 if incident.late else incident.severity.rank
        return sum(used[destination, key, severity] for severity in list(Severity)[least:])

    def _decide(self, incident: Incident, destination: str, limits: list[str], *, sent: bool) -> None:
        self._read_used().update((destination, key, incident.severity) for key in limits)
        self._read_earlier().add((incident.id, destination, incident.severity, incident.late))
        self.decided.append(
            Decision(
                incident_id=incident.id,
                destination=destination,
                sent=sent,
                flood_id="" if sent or incident.late else self._flood_for(incident),
                severity=incident.severity,
                late=incident.late,
                limits=limits,
                created_at=self._now,
                version=self._now | (_SENT if sent else 0),
            )
        )

    def _read_earlier(self) -> set[tuple[str, str, str, bool]]:
        if self._earlier is None:
            self._earlier = set()
            for ids in in_chunks(each.id for each in self._incidents):
                for incident_id, destination, severity, late, sent in self._store.rows(
                    "SELECT incident_id, destination, severity, late, sent FROM page_decisions FINAL"
                    " WHERE incident_id IN {ids:Array(String)}",
                    {"ids": ids},
                ):
                    self._earlier.add((incident_id, destination, severity, late))
                    if sent:
                        self._sent.add((incident_id, destination))
        return self._earlier

    def _read_used(self) -> Counter[tuple[str, str, str]]:
        """Only incidents that were sent add keys, so the limits themselves bound this."""
        if self._used is None:
            rows = self._store.rows(
                "SELECT destination, arrayJoin(limits) AS key, severity, count() FROM page_decisions FINAL"
                " WHERE created_at > {day:Int64}"
                f" AND (created_at > {{hour:Int64}} OR startsWith(key, '{_DAILY}'))"
                " GROUP BY destination, key, severity",
                {"day": self._now - DAY, "hour": self._now - WINDOW},
            )
            self._used = Counter({(name, key, severity): count for name, key, severity, count in rows})
        return self._used

    def _read_established(self) -> set[int]:
        """Return the hashes of the services, agents and environments that had runs over an hour ago."""
        if self._established is None:
            period = {"first": (self._now - HISTORY) // SLOT, "last": (self._now - WINDOW) // SLOT}
            columns = ", ".join(hashed(each) for each in ("service", "agent", "environment"))
            self._established = {
                name
                for names in in_chunks({name_hash(n) for each in self._incidents for n in _names(each)})
                for (name,) in self._store.rows(
                    f"SELECT DISTINCT arrayJoin([{columns}]) AS name"
                    " FROM traffic WHERE slot >= {first:Int64} AND slot < {last:Int64}"
                    " AND name IN {names:Array(UInt64)}",
                    {**period, "names": names},
                )
            }
        return self._established
