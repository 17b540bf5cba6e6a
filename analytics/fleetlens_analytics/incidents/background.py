"""The rate of bad runs that an agent has always had, which should be seen but wake nobody."""

from scipy.special import pdtrc

from fleetlens_analytics.incidents.members import RECENT
from fleetlens_analytics.incidents.traffic import SLOT
from fleetlens_core.clock import DAY, HOUR
from fleetlens_core.rows.incident import Incident
from fleetlens_core.store import Store

_HISTORY = 7 * DAY
_FEWEST_HOURS = 3  # one burst can straddle two
_FEW = 2  # bad runs in an hour that are no surge, however thin the traffic
_MOST_OCCURRENCES = 1000
# The test is repeated at every finding, so leaving the background takes strong evidence. Returning
# to it takes a rate well under that, so that an incident does not flap between the two.
_SURGE_RATIO, _SURGE_CHANCE = 3, 1e-5
_CALM_RATIO, _CALM_CHANCE = 2, 0.05


def is_usual(findings: int, expected: float, *, was_usual: bool) -> bool:
    """Compares a count with a Poisson distribution of the expected mean."""
    ratio, chance = (_SURGE_RATIO, _SURGE_CHANCE) if was_usual else (_CALM_RATIO, _CALM_CHANCE)
    return findings <= max(1, ratio * expected) or float(pdtrc(findings - 1, expected)) > chance


class Backgrounds:
    def __init__(self, store: Store, highest_share: float) -> None:
        self._store = store
        self._highest_share = highest_share
        self._shares: dict[tuple[str, str, str], float | None] = {}
        self._cached_at = 0

    def usual_share(self, incident: Incident, now: int) -> float | None:
        """Findings per run over the past week, or None if they have been neither lasting nor few."""
        if not incident.previous_id and now - incident.opened_at < (_FEWEST_HOURS - 1) * HOUR:
            return None
        if now - self._cached_at >= RECENT:
            self._shares, self._cached_at = {}, now
        key = incident.cause, incident.agent, incident.environment
        if key not in self._shares:
            self._shares[key] = self._measure(incident, now)
        return self._shares[key]

    def _measure(self, incident: Incident, now: int) -> float | None:
        values = {
            "cause": incident.cause,
            "agents": [incident.agent, *incident.agents],
            "environment": incident.environment,
            "since": now - _HISTORY,
            "until": (now - RECENT) // SLOT * SLOT,
        }
        own = "agent IN {agents:Array(String)} AND environment = {environment:String}"
        occurrences = self._store.rows(
            f"SELECT id FROM incidents FINAL WHERE cause = {{cause:String}} AND {own}"
            f" ORDER BY opened_at DESC LIMIT {_MOST_OCCURRENCES}",
            values,
        )
        bad = dict(
            self._store.rows(
                f"SELECT intDiv(joined_at, {HOUR}) AS hour, count() FROM incident_findings FINAL"
                " WHERE incident_id IN {ids:Array(String)} AND status != 'withdrawn'"
                " AND joined_at >= {since:Int64} AND joined_at < {until:Int64} GROUP BY hour",
                {**values, "ids": [each for (each,) in occurrences]},
            )
        )
        if len(bad) < _FEWEST_HOURS:
            return None
        runs = self._store.rows(
            f"SELECT intDiv(slot, {HOUR // SLOT}) AS hour, sum(runs) FROM traffic FINAL WHERE {own}"
            f" AND score = '' AND slot >= intDiv({{since:Int64}}, {SLOT})"
            f" AND slot < intDiv({{until:Int64}}, {SLOT}) GROUP BY hour",
            values,
        )
        # Earlier surges are left out, or each would make the next look ordinary.
        hours = [(bad.get(hour, 0), total) for hour, total in runs]
        calm = [(count, total) for count, total in hours if count <= max(_FEW, self._highest_share * total)]
        if sum(count > 0 for count, _ in calm) < _FEWEST_HOURS:
            return None
        share: float = sum(count for count, _ in calm) / sum(total for _, total in calm)
        return share if share <= self._highest_share else None
