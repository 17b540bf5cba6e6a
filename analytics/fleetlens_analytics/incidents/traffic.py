"""How many runs and scores each agent has had, by the time of their arrival."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleetlens_analytics.incidents.names import hashed, name_hash
from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.model import Row
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream, batch_floor

SLOT = 5 * MINUTE
HISTORY = 8 * DAY
"""A week and a day, so that a weekend can be compared with the last."""

_MOST_SERIES = 10_000
_MOST_RUNS = 2_000_000

# A run counts in each slot in which its spans arrive. A slot is recounted whole while it lasts, and
# the table keeps the highest count, so repeats and overlapping jobs change nothing. A run that is
# closed for being idle brings no new score.
_COUNT = f"""
    SELECT intDiv(if(score = '', last_seen, inserted_at), {SLOT}) AS slot,
        dimensions['environment'] AS environment, service, agent, score, uniqExact(trace_id)
    FROM summaries ARRAY JOIN arrayPushFront(CAST(mapKeys(scores), 'Array(String)'), '') AS score
    WHERE is_run AND batch_id >= {{first:String}} AND batch_id < {{last:String}}
        AND (score = '' OR state != 'incomplete' OR inserted_at - first_closed > {MINUTE})
    GROUP BY slot, environment, service, agent, score ORDER BY slot DESC LIMIT {10 * _MOST_SERIES}
"""


class Series(NamedTuple):
    environment: str
    agent: str
    score: str = ""
    """Empty for the runs themselves."""


class _Count(Row, kw_only=True):
    slot: int
    environment: str
    service: str
    agent: str
    score: str
    runs: int


class Traffic:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._feed = Feed(store, Stream.RUNS, "traffic")
        self._loaded = False
        self._slots: dict[tuple[str, Series], int] = {}
        self._agents: dict[str, set[str]] = {}
        self.last_slot: dict[Series, int] = {}
        """The latest slot in which each series had anything."""
        self._series: dict[str, list[Series]] = {}

    @property
    def behind(self) -> bool:
        return self._feed.behind

    def agents_of(self, service: str) -> set[str]:
        return self._agents.get(service, set())

    def series_of(self, agent: str) -> list[Series]:
        return self._series.get(agent, [])

    def count(self, now: int) -> bool:
        """Record what has arrived since the last call. True if anything has."""
        if not self._loaded:
            self._note(self._read_latest(now), now)
            self._loaded = True
        if manifests := self._feed.poll(_MOST_RUNS):
            first = (manifests[0].published_at - MINUTE) // SLOT * SLOT
            bounds = {"first": batch_floor(first), "last": batch_floor(manifests[-1].published_at + SLOT)}
            counts = [_count(*row) for row in self._store.rows(_COUNT, bounds)]
            self._store.insert("traffic", counts)
            self._note(counts, now)
        self._feed.commit()
        return bool(manifests)

    def histories(self, last_slots: Mapping[Series, int]) -> dict[Series, dict[int, int]]:
        """Return each series' counts up to its given slot. Empty slots are left out."""
        rows = self._store.rows(
            "SELECT environment, agent, score, slot, sum(runs) FROM traffic FINAL"
            " WHERE slot BETWEEN {first:Int64} AND {last:Int64}"
            f" AND {hashed('environment', 'agent', 'score')} IN {{series:Array(UInt64)}}"
            " GROUP BY environment, agent, score, slot",
            {
                "series": [name_hash(*series) for series in last_slots],
                "first": min(last_slots.values()) - HISTORY // SLOT,
                "last": max(last_slots.values()),
            },
        )
        found: dict[Series, dict[int, int]] = {series: {} for series in last_slots}
        for environment, agent, score, slot, runs in rows:
            series = Series(environment, agent, score)
            if series in found and 0 <= last_slots[series] - slot <= HISTORY // SLOT:
                found[series][slot] = runs
        return found

    def _read_latest(self, now: int) -> list[_Count]:
        rows = self._store.rows(
            "SELECT max(slot) AS latest, environment, service, agent, score, 0 FROM traffic"
            " WHERE slot >= {first:Int64} GROUP BY environment, service, agent, score"
            f" ORDER BY latest DESC LIMIT {_MOST_SERIES}",
            {"first": (now - HISTORY) // SLOT},
        )
        return [_count(*row) for row in rows]

    def _note(self, counts: Iterable[_Count], now: int) -> None:
        for count in counts:
            key = count.service, Series(count.environment, count.agent, count.score)
            self._slots[key] = max(self._slots.get(key, 0), count.slot)
        latest = sorted(self._slots.items(), key=lambda item: item[1])[-_MOST_SERIES:]
        self._slots = {key: slot for key, slot in latest if slot * SLOT >= now - HISTORY}
        self._agents = defaultdict(set)
        for service, series in self._slots:
            if series.agent != service:
                self._agents[service].add(series.agent)
        # A run that has not named its agent yet is the traffic of its service's only agent. Where
        # there are several it is nobody's, and where there are none the service is the agent.
        self.last_slot = {}
        for (service, series), slot in self._slots.items():
            agents = self.agents_of(service) if series.agent == service else ()
            if len(agents) <= 1:
                self.last_slot[series._replace(agent=next(iter(agents), series.agent))] = slot
        self._series = defaultdict(list)
        for series in self.last_slot:
            self._series[series.agent].append(series)


def _count(slot: int, environment: str, service: str, agent: str, score: str, runs: int) -> _Count:
    return _Count(slot=slot, environment=environment, service=service, agent=agent, score=score, runs=runs)
