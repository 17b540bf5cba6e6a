"""Counts how many runs and scores each agent has, in five-minute slots of arrival time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fleetlens_core.clock import DAY, MINUTE
from fleetlens_core.queries import traffic
from fleetlens_core.queries.summaries.incident_runs import count_traffic
from fleetlens_core.queries.traffic import SLOT, TrafficCount
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import Feed, Stream

TRAFFIC_HISTORY = 8 * DAY
"""A week and a day, so that a weekend can be compared with the previous one."""

_MAX_SERIES = 10_000
_MAX_COUNTS = 10 * _MAX_SERIES
_RUNS_PER_TICK = 2_000_000


class Series(NamedTuple):
    """One agent's runs in one environment, or one of the scores on those runs."""

    environment: str
    agent: str
    score: str = ""
    """Empty for the series of runs."""


class Traffic:
    """Reads new run summaries and stores the counts. Holds in memory the latest slot of each series."""

    def __init__(self, store: Store) -> None:
        self.last_slot: dict[Series, int] = {}
        """The latest slot in which each series had any traffic."""
        self._store = store
        self._feed = Feed(store, Stream.RUNS, "traffic")
        self._loaded = False
        self._last_slot_by_service: dict[tuple[str, Series], int] = {}
        self._agents_by_service: dict[str, set[str]] = {}
        self._series_by_agent: dict[str, list[Series]] = {}

    @property
    def behind(self) -> bool:
        return self._feed.behind

    def agents_of(self, service: str) -> set[str]:
        return self._agents_by_service.get(service, set())

    def series_of(self, agent: str) -> list[Series]:
        return self._series_by_agent.get(agent, [])

    def count(self, now: int) -> bool:
        """Count the runs that have arrived since the last call. Return True if there were any."""
        if not self._loaded:
            self._remember(
                traffic.latest_slots(self._store, (now - TRAFFIC_HISTORY) // SLOT, _MAX_SERIES), now
            )
            self._loaded = True
        if batches := self._feed.poll(_RUNS_PER_TICK):
            # Whole slots are recounted and the table keeps the highest count, so a repeat changes nothing.
            since = (batches[0].published_at - MINUTE) // SLOT * SLOT
            counts = count_traffic(self._store, since, batches[-1].published_at + SLOT, _MAX_COUNTS)
            traffic.insert(self._store, counts)
            self._remember(counts, now)
        self._feed.commit()
        return bool(batches)

    def histories(self, last_slots: Mapping[Series, int]) -> dict[Series, dict[int, int]]:
        """Return each series' counts by slot, up to the slot given for it. Empty slots are left out."""
        length = TRAFFIC_HISTORY // SLOT
        first, last = min(last_slots.values()) - length, max(last_slots.values())
        found: dict[Series, dict[int, int]] = {series: {} for series in last_slots}
        for environment, agent, score, slot, runs in traffic.runs_by_slot(
            self._store, last_slots, first, last
        ):
            series = Series(environment, agent, score)
            if series in found and 0 <= last_slots[series] - slot <= length:
                found[series][slot] = runs
        return found

    def _remember(self, counts: Iterable[TrafficCount], now: int) -> None:
        slots = self._last_slot_by_service
        for count in counts:
            key = count.service, Series(count.environment, count.agent, count.score)
            slots[key] = max(slots.get(key, 0), count.slot)
        newest = sorted(slots.items(), key=lambda item: item[1])[-_MAX_SERIES:]
        self._last_slot_by_service = {
            key: slot for key, slot in newest if slot * SLOT >= now - TRAFFIC_HISTORY
        }

        self._agents_by_service = defaultdict(set)
        for service, series in self._last_slot_by_service:
            if series.agent != service:
                self._agents_by_service[service].add(series.agent)

        # A run that has not named its agent yet carries its service's name. If the service has one agent, the
        # run counts for that agent. If it has several, the run is ignored. If it has none, the name stays.
        self.last_slot = {}
        for (service, series), slot in self._last_slot_by_service.items():
            agents = self.agents_of(service) if series.agent == service else ()
            if len(agents) <= 1:
                self.last_slot[series._replace(agent=next(iter(agents), series.agent))] = slot

        self._series_by_agent = defaultdict(list)
        for series in self.last_slot:
            self._series_by_agent[series.agent].append(series)
