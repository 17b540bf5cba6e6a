"""Reads run summaries, and rebuilds a run from its stored steps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, cast

from fleetlens_analytics.cohorts.query import runs_measured
from fleetlens_analytics.runs.clock_offsets import recorded_offsets
from fleetlens_analytics.runs.revision import assemble_trace
from fleetlens_analytics.runs.trace import Trace
from fleetlens_analytics.runs.view import RunView
from fleetlens_api.errors import ApiError, Code
from fleetlens_api.models.base import Page
from fleetlens_api.models.runs import Run, RunQuery, run_model
from fleetlens_api.services.parameters import decode_position, dimension_filter, encode_position, time_range
from fleetlens_api.services.traces import trace_status
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model import run as stored
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.symptom import ANY_SYMPTOM, Symptom
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.learned import read_learned
from fleetlens_core.queries.listing import Where
from fleetlens_core.queries.notes import notes_of_traces
from fleetlens_core.queries.scores import people_scores
from fleetlens_core.queries.steps import steps_of_runs
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.summaries.listing import Operator, RunFilter, ScoreTest, page_of_runs
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.queries.verdicts import read_verdicts
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

MAX_SPANS_TO_ASSEMBLE = 30_000  # assembling a larger run would take many seconds

_SCORE_TEST = re.compile(r"([^<=>]*[^<=>\s])\s*(<=|>=|<|>|=)\s*([^<=>]+)")
_NUMBER = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")

NotAssembled = Literal["too large", "expired", "failed"]
"""Why a run could not be assembled from its steps."""


@dataclass(frozen=True)
class AssembledRun:
    view: RunView
    learned: Learned
    """The baselines that were used to assemble the run."""


def get_run(store: Store, settings: Settings, trace_id: str) -> Run:
    return with_person_score(store, settings, *require_run(store, settings, trace_id))


def require_run(store: Store, settings: Settings, trace_id: str) -> tuple[stored.Run, Verdict | None]:
    """Return the run's summary and verdict, or raise an error that says why there is no such run."""
    trace = trace_status(store, settings, trace_id)
    if trace.summary is None:
        raise ApiError(Code.NOT_FOUND, f"There is no run {trace_id}: it has not arrived, or it has expired.")
    if not trace.summary.is_run:
        raise ApiError(
            Code.NOT_FOUND,
            f"Trace {trace_id} has no GenAI span, so it is not a run. See /api/v1/traces/{trace_id}.",
        )
    return trace.summary, trace.verdict


def with_person_score(store: Store, settings: Settings, summary: stored.Run, verdict: Verdict | None) -> Run:
    """A person's score is not in the summary, so it is read here."""
    by_people = people_scores(store, [summary.trace_id], settings.queries.limits())
    return run_model(summary, verdict, by_people.get(summary.trace_id))


def list_runs(store: Store, settings: Settings, query: RunQuery) -> Page[Run]:
    """This ignores `query.q`. See `search.search_runs`."""
    wanted = run_filter(store, settings, query)
    after = decode_position(query.cursor, query.sort)
    first_seen, last = page_of_runs(
        store, wanted, sort=query.sort, after=after, limit=query.limit, limits=settings.queries.limits()
    )
    runs = read_runs(store, settings, first_seen)
    return Page(items=list(runs.values()), next=encode_position(last, query.sort))


def run_filter(store: Store, settings: Settings, query: RunQuery) -> RunFilter:
    return RunFilter(
        started=time_range(query.since, query.until) if query.since or query.until else None,
        dimensions=dimension_filter(query, settings),
        session_id=query.session_id,
        finding_kinds=query.kind,
        symptoms=known_symptoms(query.symptom, settings),
        failing_score=query.failing_score,
        states=query.state,
        outcomes=query.outcome,
        user_id=query.user_id,
        trace_prefix=query.trace_prefix and query.trace_prefix.lower(),
        tools=query.tool,
        errors=query.error,
        scores=[_score_test(text) for text in query.score],
        pinned=query.pinned,
        looping=query.looping,
        conditions=_metric_conditions(store, settings, query),
    )


def _score_test(text: str) -> ScoreTest:
    if parts := _SCORE_TEST.fullmatch(text.strip()):
        name, operator, value = parts.groups()
        if _NUMBER.fullmatch(value):
            return ScoreTest(name, cast(Operator, operator), float(value))
        if operator == "=":
            return ScoreTest(name, "=", value)
    raise ApiError(
        Code.INVALID, "score: give a name, one of < <= = >= > and a number, as in success<0.5, or NAME=LABEL."
    )


def _metric_conditions(store: Store, settings: Settings, query: RunQuery) -> list[Where]:
    if query.with_metric and query.without_metric:
        raise ApiError(Code.INVALID, "without_metric: give this or with_metric, but not both.")
    if not (metric := query.with_metric or query.without_metric):
        return []
    since, until = time_range(query.since, query.until)
    return [runs_measured(store, settings, metric, since, until, measured=bool(query.with_metric))]


def known_symptoms(names: list[str], settings: Settings) -> list[str]:
    """A misspelt name must not look like a symptom that no run has."""
    known = [ANY_SYMPTOM, *Symptom, *settings.symptoms.custom]
    if unknown := [name for name in names if name not in known]:
        raise FleetlensError(f"{unknown[0][:80]!r} is not a symptom. Use one of {', '.join(known)}.")
    return names


def find_runs(store: Store, settings: Settings, trace_ids: list[str]) -> dict[str, Run]:
    """Return the runs by trace id. Runs that have expired or were erased are left out."""
    return read_runs(store, settings, first_seen_times(store, trace_ids, settings.queries.limits()))


def read_runs(store: Store, settings: Settings, first_seen: Mapping[str, int]) -> dict[str, Run]:
    """The result has the same order as `first_seen`."""
    limits = settings.queries.limits()
    summaries, verdicts = read_summaries(store, first_seen, limits), read_verdicts(store, first_seen, limits)
    by_people = people_scores(store, summaries, limits)
    return {
        trace_id: run_model(summaries[trace_id], verdicts.get(trace_id), by_people.get(trace_id))
        for trace_id in first_seen
        if trace_id in summaries
    }


def assemble_run(store: Store, settings: Settings, summary: stored.Run) -> AssembledRun | NotAssembled:
    """Assemble a run from its stored steps as the tracker did. Scores are left out: the summary has them."""
    if summary.spans > MAX_SPANS_TO_ASSEMBLE:
        return "too large"
    limits, trace = settings.queries.limits(), Trace(summary.trace_id)
    for step in sorted(steps_of_runs(store, [summary], limits), key=lambda step: step.batch_id):
        trace.add_step(step, 0)
    if len(trace.spans) < summary.spans:  # the remaining steps would give counts that differ from the summary
        return "expired"
    for note in notes_of_traces(store, [trace.id], limits):
        trace.add_note(note)
    learned = read_learned(store.unlimited)  # only entry points and models' windows are used
    view = assemble_trace(trace, trace.steps(), recorded_offsets(summary), settings, learned)
    return "failed" if view is None else AssembledRun(view, learned)
