"""Finds the releases around an incident's onset, and those that came later."""

from collections.abc import Sequence
from dataclasses import replace

from fleetlens_analytics.cohorts.releases import evidence_of_new, is_release_dimension
from fleetlens_analytics.explanations import wording
from fleetlens_analytics.explanations.report import PromptDiff, Release
from fleetlens_analytics.variants.changes import prompt_change
from fleetlens_core.clock import END_OF_TIME, HOUR, MINUTE, to_datetime
from fleetlens_core.model.dimensions import BUILT_IN_DIMENSIONS
from fleetlens_core.model.incident import Incident
from fleetlens_core.model.prompt import PROMPT_VARIANT
from fleetlens_core.queries.prompts import variants_of_agent
from fleetlens_core.queries.summaries import bad_runs
from fleetlens_core.queries.summaries.bad_runs import Problem, UsedValue
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

FOLLOWED_FOR = 24 * HOUR
"""Runs are read until this long after the incident ended."""

_BEFORE_ONSET = 3 * HOUR
_MAX_CANDIDATES = 100
_MAX_RELEASES = 10
_MIN_EARLIER_RUNS = 10
_MIN_EVIDENCE = 7  # nats: a value that was always there, or still is, reaches this about once in a thousand
_MIN_IDLE_TIME = MINUTE
_CLEARLY_MORE, _NEARLY_ALL = 0.15, 0.9  # shares of the bad runs


def find_releases(store: Store, settings: Settings, incident: Incident, problem: Problem) -> list[Release]:
    limits = settings.queries.limits()
    # Nodes come and go all the time, so a new one counts only if the incident names it.
    names = [
        name
        for name in sorted({*BUILT_IN_DIMENSIONS, *settings.dimensions})
        if is_release_dimension(name, settings.cohorts) and (name != "node" or name in problem.release)
    ]
    followed = replace(problem, until=min(problem.until + FOLLOWED_FOR, END_OF_TIME))
    used = bad_runs.used_values(store, followed, names, limits)
    candidates = [
        each
        for each in used
        if problem.release.get(each.dimension) == each.value
        or (each.first_seen >= problem.onset - _BEFORE_ONSET and each.dimension != "node")
    ][:_MAX_CANDIDATES]
    if not candidates:
        return []
    times = sorted({END_OF_TIME, *(at for each in candidates for at in _period(each))})
    before = bad_runs.runs_before(store, followed, times, limits)
    counts = bad_runs.bad_runs_by_value(store, problem, [*names, "agent"], limits)
    bad = {key: runs for key, (runs, _) in counts.items()}
    new = [each for each in candidates if each.agent in before and _is_new(each, before[each.agent], used)]
    new.sort(key=lambda each: (-bad.get(each[:3], 0), each.dimension == PROMPT_VARIANT, each.first_seen))
    releases = []
    for each in new[:_MAX_RELEASES]:
        previous = _previous(each, used)
        diff = _prompt_diff(store, settings, each, previous)
        of_agent = counts.get((each.agent, "agent", each.agent), (0, 0))
        suspected = _is_suspected(counts.get(each[:3], (0, 0)), of_agent)
        releases.append(
            Release(
                summary=wording.release(each, previous, diff),
                agent=each.agent,
                dimension=each.dimension,
                value=each.value,
                previous=previous,
                first_seen=to_datetime(each.first_seen),
                last_seen=to_datetime(each.last_seen),
                runs=each.runs,
                bad_runs=bad.get(each[:3], 0),
                suspected=suspected,
                after_incident_opened=each.first_seen > incident.opened_at,
                withdrawn=_is_withdrawn(each, before[each.agent]),
                prompt_diff=diff,
            )
        )
    return releases


def _is_suspected(own: tuple[int, int], of_agent: tuple[int, int]) -> bool | None:
    """Each pair counts bad runs and all runs. A release that nearly every run has cannot be cleared."""
    if not of_agent[0]:
        return None
    return own[0] / of_agent[0] >= min(own[1] / of_agent[1] + _CLEARLY_MORE, _NEARLY_ALL)


def _period(value: UsedValue) -> tuple[int, int, int]:
    return value.first_seen, value.last_seen + 1, value.last_seen + _MIN_IDLE_TIME


def _is_new(value: UsedValue, before: dict[int, int], used: Sequence[UsedValue]) -> bool:
    earlier = before[value.first_seen]
    if value.dimension == PROMPT_VARIANT and _previous(value, used) is None:
        return False  # an agent's first runs have no variant, because it has not been learned yet
    is_late = evidence_of_new(value.sessions, earlier, max(before[value.last_seen + 1], 1)) >= _MIN_EVIDENCE
    return earlier >= _MIN_EARLIER_RUNS and bool(is_late)


def _is_withdrawn(value: UsedValue, before: dict[int, int]) -> bool:
    """This is the test for a new value, with time reversed."""
    runs, later = (before[END_OF_TIME] - before[at] for at in (value.first_seen, value.last_seen + 1))
    is_idle = before[END_OF_TIME] > before[value.last_seen + _MIN_IDLE_TIME]
    return (
        is_idle
        and later >= _MIN_EARLIER_RUNS
        and bool(evidence_of_new(value.sessions, later, runs) >= _MIN_EVIDENCE)
    )


def _previous(value: UsedValue, used: Sequence[UsedValue]) -> str | None:
    """Return the most used of the earlier values. Those still in use just before this one are preferred."""
    earlier = [each for each in used if each[:2] == value[:2] and each.first_seen < value.first_seen]
    latest = min(max((each.last_seen for each in earlier), default=0), value.first_seen)
    return next((each.value for each in earlier if each.last_seen >= latest - MINUTE), None)


def _prompt_diff(
    store: Store, settings: Settings, value: UsedValue, previous: str | None
) -> PromptDiff | None:
    if value.dimension != PROMPT_VARIANT or previous is None:
        return None
    known = variants_of_agent(store, value.agent, settings.queries.limits())
    if not (known and (new := known.variant(value.value)) and (old := known.variant(previous))):
        return None
    change = prompt_change(known, old, new, with_text=settings.redaction.store_content)
    return PromptDiff(**{name: change[name] for name in PromptDiff.model_fields})
