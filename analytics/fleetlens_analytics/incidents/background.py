"""The rate of bad runs that an agent has always had, which should be seen but wake nobody."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from scipy.special import pdtrc

from fleetlens_analytics.incidents.members import RECENT
from fleetlens_analytics.incidents.names import hashed, name_hash
from fleetlens_analytics.incidents.traffic import SLOT
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.model.incident import Incident
from fleetlens_core.store import Store, in_chunks

_HISTORY = 7 * DAY
_FEWEST_HOURS = 3  # one burst can straddle two
_FEW = 2  # bad runs in an hour that are no surge, however thin the traffic
_MOST_OCCURRENCES = 1000
_INCIDENTS_PER_QUERY = 100
# The test is repeated at every finding, so leaving the background takes strong evidence. Returning
# to it takes a rate well under that, so that an incident does not flap between the two.
_SURGE_RATIO, _SURGE_CHANCE = 3, 1e-5
_CALM_RATIO, _CALM_CHANCE = 2, 0.05


def is_usual(findings: int, expected: float, *, was_usual: bool) -> bool:
    """Compares a count with a Poisson distribution of the expected mean."""
    ratio, chance = (_SURGE_RATIO, _SURGE_CHANCE) if was_usual else (_CALM_RATIO, _CALM_CHANCE)
    return findings <= max(1, ratio * expected) or float(pdtrc(findings - 1, expected)) > chance


def _key(incident: Incident) -> tuple[str, str, str]:
    return incident.cause, incident.agent, incident.environment


def _places(incident: Incident) -> set[int]:
    return {name_hash(agent, incident.environment) for agent in (incident.agent, *incident.agents)}


def _has_history(incident: Incident, now: int) -> bool:
    return bool(incident.previous_id) or now - incident.opened_at >= (_FEWEST_HOURS - 1) * HOUR


class Backgrounds:
    """`measure` the incidents together, then ask for each one's `usual_share`."""

    def __init__(self, store: Store, highest_share: float) -> None:
        self._store = store
        self._highest_share = highest_share
        self._shares: dict[tuple[str, str, str], float | None] = {}
        self._cached_at = 0

    def measure(self, incidents: Iterable[Incident], now: int) -> None:
        if now - self._cached_at >= RECENT:
            self._shares, self._cached_at = {}, now
        wanted = [each for each in incidents if _has_history(each, now) and _key(each) not in self._shares]
        period = {"since": now - _HISTORY, "until": (now - RECENT) // SLOT * SLOT}
        for chunk in in_chunks(wanted, _INCIDENTS_PER_QUERY):
            findings = self._findings_by_hour(chunk, period)
            bad = {
                each.id: sum((findings[each.cause, place] for place in _places(each)), Counter[int]())
                for each in chunk
            }
            runs = self._runs_by_hour([each for each in chunk if len(bad[each.id]) >= _FEWEST_HOURS], period)
            for each in chunk:
                own = sum((runs[place] for place in _places(each)), Counter[int]())
                self._shares[_key(each)] = self._share(bad[each.id], own)

    def usual_share(self, incident: Incident, now: int) -> float | None:
        """Findings per run over the past week, or None if they have been neither lasting nor few."""
        return self._shares[_key(incident)] if _has_history(incident, now) else None

    def _findings_by_hour(
        self, incidents: Sequence[Incident], period: dict[str, int]
    ) -> defaultdict[tuple[str, int], Counter[int]]:
        rows = self._store.rows(
            f"SELECT id, cause, {hashed('agent', 'environment')} AS place FROM incidents FINAL"
            " WHERE cause IN {causes:Array(String)} AND place IN {places:Array(UInt64)}"
            " AND ifNull(ended_at >= {since:Int64}, true)"
            f" ORDER BY opened_at DESC LIMIT {_MOST_OCCURRENCES} BY cause, place",
            {
                **period,
                "causes": list({each.cause for each in incidents}),
                "places": list({place for each in incidents for place in _places(each)}),
            },
        )
        occurrences = {incident_id: (cause, place) for incident_id, cause, place in rows}
        found: defaultdict[tuple[str, int], Counter[int]] = defaultdict(Counter)
        for ids in in_chunks(occurrences):
            for incident_id, hour, count in self._store.rows(
                f"SELECT incident_id, intDiv(joined_at, {HOUR}) AS hour, count() FROM incident_findings FINAL"
                " WHERE incident_id IN {ids:Array(String)} AND status != 'withdrawn'"
                " AND joined_at >= {since:Int64} AND joined_at < {until:Int64} GROUP BY incident_id, hour",
                {**period, "ids": ids},
            ):
                found[occurrences[incident_id]][hour] += count
        return found

    def _runs_by_hour(
        self, incidents: Sequence[Incident], period: dict[str, int]
    ) -> defaultdict[int, Counter[int]]:
        found: defaultdict[int, Counter[int]] = defaultdict(Counter)
        for places in in_chunks({place for each in incidents for place in _places(each)}):
            for place, hour, runs in self._store.rows(
                f"SELECT {hashed('agent', 'environment')} AS place, intDiv(slot, {HOUR // SLOT}) AS hour,"
                " sum(runs) FROM traffic FINAL WHERE place IN {places:Array(UInt64)} AND score = ''"
                f" AND slot >= intDiv({{since:Int64}}, {SLOT}) AND slot < intDiv({{until:Int64}}, {SLOT})"
                " GROUP BY place, hour",
                {**period, "places": places},
            ):
                found[place][hour] = runs
        return found

    def _share(self, bad: Counter[int], runs: Counter[int]) -> float | None:
        # Earlier surges are left out, or each would make the next look ordinary.
        hours = [(bad[hour], total) for hour, total in runs.items()]
        calm = [(count, total) for count, total in hours if count <= max(_FEW, self._highest_share * total)]
        if sum(count > 0 for count, _ in calm) < _FEWEST_HOURS:
            return None
        share: float = sum(count for count, _ in calm) / sum(total for _, total in calm)
        return share if share <= self._highest_share else None
