"""Limits how many incidents a destination is sent one by one. The rest go into a flood summary.

The usual cause of a flood is an id in a name, such as the agent `worker-7f3a`, which opens an incident for
every run. The limits must stop that flood and still let a real incident elsewhere through. So an incident
has to fit within several limits, from narrow to wide. These are the alerts allowed in an hour, with N as
the destination's `flood_after`:

    incidents whose names differ only in ids                               N
    incidents of one service                                               2N
    first incidents of new services with similar names or the same cause   2N - 2
    each service's first incident of the hour, added up over all services  2N
    each service's further incidents, added up over all services           2N - 1

Known names, new names in a known service, and new services each have their own set of these limits.

An incident that is sent counts against all of its limits. An incident that is held back counts only against
the narrowest limit that was full. That limit then stays full for as long as the flood lasts, and the wider
limits keep room for other services.

For example, with N = 5, take 300 incidents in one service, for the agents `worker-1` to `worker-300`. Five
are sent. The other 295 count only against the first limit, so the service has used 5 of its 10. An incident
for the agent `planner` in the same service is therefore still sent.

Usage is counted from the stored decisions, so the limits survive a restart.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import cached_property

from fleetlens_analytics.incidents.traffic import TRAFFIC_HISTORY
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.incident import Incident, Severity, stable_id
from fleetlens_core.model.notification import AlertDecision
from fleetlens_core.queries import alert_decisions
from fleetlens_core.queries.traffic import names_with_runs
from fleetlens_core.settings.alerts import DestinationSettings
from fleetlens_core.store import Store

RATE_LIMIT_WINDOW = HOUR

# Incidents from a backfill or a replay have only this limit. Those over it are not summarised.
_LATE_INCIDENTS_PER_WINDOW = 3
_MAX_WORDS = 8
_WORD = re.compile(r"[^\W_]+")
_LOOKS_LIKE_ID = re.compile(r".*\d.*|[a-fA-F]{4,}")
# This bit is set in the version of a decision to send. The row with the highest version wins, so a second
# copy of the job cannot mark an incident as held back after it was sent.
_SENT_BIT = 1 << 63


class RateLimiter:
    """Applies the limits during one update. Call `allow` for each new incident, then store `decisions`.

    Most updates send nothing, so the stored decisions are read only when they are first needed.
    """

    def __init__(
        self,
        destinations: Mapping[str, DestinationSettings],
        store: Store,
        incidents: Collection[Incident],
        flood_id_for: Callable[[Incident], str],
        now: int,
    ) -> None:
        self.decisions: list[AlertDecision] = []
        self._destinations = destinations
        self._store = store
        self._incidents = incidents
        self._flood_id_for = flood_id_for
        self._now = now

    def allow(self, incident: Incident, destination: str) -> bool:
        """Return True if the incident may be sent by itself.

        An incident that was held back is considered again when its severity rises, or it stops being late.
        """
        if last := self._last_decisions.get((incident.id, destination)):
            severity, late, sent = last
            if sent or (severity, late) == (incident.severity, incident.late):
                return sent
        limits = self._limits(incident, destination)
        full = [key for key, size in limits.items() if self._used(destination, key, incident) >= size]
        if not full:
            self._record(incident, destination, list(limits), sent=True)
            return True
        # An incident that is held back counts against the narrowest full limit, which keeps that limit full
        # while the flood lasts. People still hear of the incident, through the flood summary.
        # A late incident (from a backfill or a replay) is in no flood summary, so it counts against nothing.
        # Its limit then has room again after an hour. Otherwise a backfill that lasts all day would send
        # three alerts at its start, and nothing after that.
        counts_against = [] if incident.late else full[:1]
        self._record(incident, destination, counts_against, sent=False)
        return False

    def count_escalation(self, incident: Incident, destination: str) -> None:
        """An escalation is always sent, and it counts against the limits at its new severity."""
        self._record(incident, destination, list(self._limits(incident, destination)), sent=True)

    def _limits(self, incident: Incident, destination: str) -> dict[str, int]:
        """Return the size of each limit that applies, by key, narrowest first. The keys are stored."""
        if incident.late:
            return {"late": _LATE_INCIDENTS_PER_WINDOW}
        size, names = self._destinations[destination].flood_after, _names(incident)
        known = [not name or name in self._known_names for name in names]
        service, service_is_known = names[0], known[0]
        # A name that contains an id is always new. So three groups have separate limits: known names, new
        # names in a known service, and new services. Known names also have separate limits for each kind.
        # New names do not, because one naming mistake causes incidents of several kinds.
        group = ("known", incident.kind) if all(known) else ("new", service_is_known)
        service_key = stable_id("service", group, service)
        limits = {_key_without_ids(incident, known=all(known)): size, service_key: 2 * size}
        if self._used(destination, service_key, incident):
            # "further pages" means further alerts. The text is part of a stored key.
            return {**limits, stable_id("further pages", group): 2 * size - 1}
        if not service_is_known:
            # This leaves room for two services that have nothing in common with the flood.
            in_common = [*_name_patterns(service), incident.cause]
            limits |= {stable_id("similar", each): max(size, 2 * size - 2) for each in in_common}
        return {**limits, stable_id("services", group): 2 * size}

    def _used(self, destination: str, key: str, incident: Incident) -> int:
        """Return a limit's usage. Lower severities are left out, so warnings never block a critical alert."""
        lowest_rank = 0 if incident.late else incident.severity.rank
        return sum(self._usage[destination, key, severity] for severity in list(Severity)[lowest_rank:])

    def _record(self, incident: Incident, destination: str, keys: list[str], *, sent: bool) -> None:
        self._usage.update((destination, key, incident.severity) for key in keys)
        self._last_decisions[incident.id, destination] = incident.severity, incident.late, sent
        self.decisions.append(
            AlertDecision(
                incident_id=incident.id,
                destination=destination,
                sent=sent,
                flood_id="" if sent or incident.late else self._flood_id_for(incident),
                severity=incident.severity,
                late=incident.late,
                limits=keys,
                created_at=self._now,
                version=self._now | (_SENT_BIT if sent else 0),
            )
        )

    @cached_property
    def _last_decisions(self) -> dict[tuple[str, str], tuple[str, bool, bool]]:
        """(severity, late, sent), by incident id and destination."""
        rows = alert_decisions.for_incidents(self._store, (incident.id for incident in self._incidents))
        return {(key, name): (severity, late, sent) for key, name, severity, late, sent in rows}

    @cached_property
    def _usage(self) -> Counter[tuple[str, str, str]]:
        return alert_decisions.limit_usage(self._store, self._now - RATE_LIMIT_WINDOW, self._now - DAY)

    @cached_property
    def _known_names(self) -> set[str]:
        """The incidents' services, agents and environments that already had runs over an hour ago."""
        names = {name for incident in self._incidents for name in _names(incident)}
        return names_with_runs(self._store, names, self._now - TRAFFIC_HISTORY, self._now - RATE_LIMIT_WINDOW)


def _names(incident: Incident) -> list[str]:
    """Return the service, agent and environment. A cohort or a traffic stop uses its agent as the service."""
    return [incident.service or incident.agent, incident.agent, incident.environment]


def _key_without_ids(incident: Incident, *, known: bool) -> str:
    """Return a key that incidents of any kind share if their names differ only in ids."""
    names = [_words_without_ids(name) for name in _names(incident)]
    if not known and any("*" in words for words in names):
        # New names with ids are counted over a day, so that even a slow flood reaches the limit.
        return alert_decisions.DAILY_PREFIX + stable_id(names)
    details = [incident.subject, *(text for pair in sorted(incident.cohort.items()) for text in pair)]
    return stable_id("alike", known, names, [_words_without_ids(text) for text in details])


def _words_without_ids(name: str) -> list[str]:
    """Split a name into words and replace each id with "*". "worker-7f3a" gives ["worker", "*"]."""
    words: list[str] = []
    for word in _WORD.findall(name):
        if not _LOOKS_LIKE_ID.fullmatch(word):
            words.append(word)
        elif words[-1:] != ["*"]:
            words.append("*")
    return words


def _name_patterns(name: str) -> list[str]:
    """Replace each word in turn with "*". "shop-eu" gives ["* eu", "shop *"]. A single word gives none."""
    words = _words_without_ids(name)[:_MAX_WORDS]
    return [" ".join([*words[:at], "*", *words[at + 1 :]]) for at in range(len(words)) if len(words) > 1]
