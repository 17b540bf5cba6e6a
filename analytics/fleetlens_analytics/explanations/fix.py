"""Says whether the runs since a rollback, or since a later release, are back to what is expected."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from fleetlens_analytics.cohorts.wording import cohort_words
from fleetlens_analytics.explanations import wording
from fleetlens_analytics.explanations.problem import IncidentRuns
from fleetlens_analytics.explanations.releases import FOLLOWED_FOR
from fleetlens_analytics.explanations.report import Fix, FixState, Release
from fleetlens_analytics.explanations.sample import expected_rate
from fleetlens_analytics.statistics.intervals import Z95, wilson
from fleetlens_core.clock import END_OF_TIME, from_datetime, to_datetime
from fleetlens_core.model.incident import Incident
from fleetlens_core.queries.summaries.bad_runs import UNNAMED, Problem, Stratum, count_strata
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, Values

_MICROSECOND = 1000  # a datetime drops anything finer


class _Attempt(NamedTuple):
    at: int
    words: str
    """Words that complete "runs since"."""
    release: Mapping[str, str] = {}


def check_fix(
    store: Store, settings: Settings, incident: Incident, runs: IncidentRuns, releases: Sequence[Release]
) -> Fix:
    """The fix worked if the 95% interval of the share of bad runs is nearer to normal than to the incident's.

    It did not if the interval shows that over a quarter of the loss remains. Runs count as independent.
    """
    attempt = _latest_attempt(incident, releases)
    if attempt is None:
        return Fix(summary="No rollback or later release has been seen.", state=FixState.NOT_SEEN)
    limits = settings.queries.limits()
    problem = runs.in_cohort
    during = count_strata(store, replace(problem, until=min(attempt.at, problem.until)), limits)
    later = replace(
        problem,
        since=attempt.at,
        onset=attempt.at,
        until=min(problem.until + FOLLOWED_FOR, END_OF_TIME),
        release=attempt.release,
        incident_id="",
    )
    agents = {each.agent for each in during if each.affected_bad}
    agents |= {each.agent for each in during if UNNAMED in agents}
    after = {each[:2]: each for each in count_strata(store, later, limits) if each.agent in agents}
    total, bad = _runs_and_bad(after.values())
    # What is expected comes from the incident's compared runs, in the later runs' mix.
    mixed = [each._replace(affected=after[each[:2]].affected if each[:2] in after else 0) for each in during]
    expected = expected_rate(mixed)
    if expected is None and not incident.standing:
        expected = 0.0
    state, others = FixState.TOO_EARLY, ""
    if total and expected is not None:
        total_during, bad_during = _runs_and_bad(during)
        loss = max(bad_during / max(total_during, 1) - (expected_rate(during) or 0), 0)
        low, high = wilson(bad / total, total, Z95)
        still_bad = expected + loss / 4
        if low > still_bad:
            state = FixState.NOT_WORKED
        elif high < expected + loss / 2:
            state = FixState.WORKED
            rest, rest_bad = _not_reached(store, later, problem.release, agents, limits)
            if rest and wilson(rest_bad / rest, rest, Z95)[0] > still_bad:
                state, others = FixState.PARTLY_WORKED, " " + wording.not_reached(rest, rest_bad)
    expected_bad = None if expected is None else round(expected * total, 1)
    return Fix(
        summary=wording.fix(state, attempt.words, total, bad, expected_bad) + others,
        state=state,
        since=to_datetime(attempt.at),
        runs=total,
        bad_runs=bad,
        expected_bad_runs=expected_bad,
    )


def _runs_and_bad(strata: Collection[Stratum]) -> tuple[int, int]:
    return sum(each.affected for each in strata), sum(each.affected_bad for each in strata)


def _not_reached(
    store: Store, later: Problem, faulty: Mapping[str, str], agents: set[str], limits: Values
) -> tuple[int, int]:
    """Count the incident's recent runs that lack the later release, and the bad ones among them.

    A rollout takes a while, so only the second half of the time since it began counts.
    """

    def count(release: Mapping[str, str]) -> tuple[int, int]:
        strata = count_strata(store, replace(later, onset=middle, release=release), limits)
        return _runs_and_bad([each for each in strata if each.agent in agents])

    if not later.release:
        return 0, 0
    middle = (later.onset + min(later.until, store.clock.now())) // 2
    runs, bad = count(faulty)
    replaces = not later.release.keys().isdisjoint(faulty)
    reached, reached_bad = (0, 0) if replaces else count({**faulty, **later.release})
    return runs - reached, bad - reached_bad


def _latest_attempt(incident: Incident, releases: Sequence[Release]) -> _Attempt | None:
    """`releases` has the one with the most bad runs first."""
    later = [each for each in releases if each.after_incident_opened and not each.withdrawn]
    if later:
        newest = max(later, key=lambda each: each.first_seen)
        words = f"the release of {cohort_words({newest.dimension: newest.value})}"
        return _Attempt(from_datetime(newest.first_seen), words, {newest.dimension: newest.value})
    suspects = [each for each in releases if each.bad_runs and not each.after_incident_opened]
    if gone := next((each for each in suspects if each.withdrawn), None):
        words = f"the rollback of {cohort_words({gone.dimension: gone.value})}"
        return _Attempt(from_datetime(gone.last_seen) + _MICROSECOND, words)
    return None if incident.ended_at is None else _Attempt(incident.ended_at, "the incident ended")
