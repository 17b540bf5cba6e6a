"""The MCP tools. A function's docstring and parameters are what the model reads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import Annotated, Any, TypeVar

from fastapi.concurrency import run_in_threadpool
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import Field

from fleetlens_analytics.cohorts.compare.gate import MARGIN
from fleetlens_analytics.cohorts.query import CohortSort
from fleetlens_api.dependencies import store_in_turn
from fleetlens_api.error_responses import describe_error
from fleetlens_api.mcp.replies import MAX_CHARS, as_json, cut, reply
from fleetlens_api.models.base import DimensionValue, FindingKind, Id, Since, Text, TraceId, Until
from fleetlens_api.models.incidents import IncidentQuery
from fleetlens_api.models.reports import CohortQuery, CompareQuery
from fleetlens_api.models.runs import Run, RunQuery
from fleetlens_api.models.search import Match, Transcript
from fleetlens_api.services.cohorts import compare_cohorts, list_cohorts
from fleetlens_api.services.explanations import explain_incident
from fleetlens_api.services.incidents import list_incidents, worst_incidents
from fleetlens_api.services.reports import get_coverage
from fleetlens_api.services.search import search_runs
from fleetlens_api.services.transcripts import get_session_transcript, get_transcript
from fleetlens_core.errors import FleetlensError
from fleetlens_core.model.run import Outcome

_Result = TypeVar("_Result")
_Context = Context[None, Any]

# Not `str | None`: the SDK would then parse a phrase such as `{"id": 7}` as JSON.
_OptionalText = Annotated[str, Field(max_length=1000)]
_Conditions = Annotated[
    tuple[DimensionValue, ...],
    Field(max_length=8, description="DIMENSION=VALUE, such as agent=support or prompt_version=v42."),
]
_Side = Annotated[_Conditions, Field(min_length=1)]
_Limit = Annotated[int, Field(ge=1, le=20)]
_Position = Annotated[int, Field(ge=0, description="From the `next` of the previous reply.")]

_INCIDENT_FIELDS = {
    *("id", "title", "summary", "kind", "severity", "status", "agent", "cohort", "started_at", "ended_at"),
    *("impact", "shared"),
}
_RUN_FIELDS = {
    *("trace_id", "agent", "session_id", "user_id", "started_at", "state", "outcome", "failure"),
    *("symptoms", "finding_kinds", "kept", "llm_calls", "cost_usd"),
}
_TRANSCRIPT_CHARS = MAX_CHARS * 3 // 4  # leaves room for the marks around each text


async def _call(context: _Context, service: Callable[..., _Result], *args: Any, **kwargs: Any) -> _Result:
    """Call a service as a route would: in a worker thread, and within the limit on concurrent queries."""
    request = context.request_context.request
    assert request is not None
    try:
        async with asynccontextmanager(store_in_turn)(request) as store:
            return await run_in_threadpool(service, store, request.app.state.settings, *args, **kwargs)
    except FleetlensError as error:
        raise ToolError(describe_error(error)[1]) from error


async def incidents(context: _Context, since: Since = None, until: Until = None, limit: _Limit = 10) -> str:
    """List the ongoing incidents, worst first: by severity, then by the number of sessions affected.

    With `since` or `until`, list those that were open at some time in that range, ended or not, newest first.
    Pass an incident's id to `explanation` to get its cause.
    """
    if since or until:
        page = await _call(context, list_incidents, IncidentQuery(since=since, until=until, limit=limit))
        found, more = page.items, page.next is not None
    else:
        found, more = await _call(context, worst_incidents, limit)
    return reply({"incidents": [each.model_dump(include=_INCIDENT_FIELDS) for each in found], "more": more})


async def explanation(context: _Context, incident_id: Id) -> str:
    """Explain an incident: what changed, what its bad runs share, who is affected and whether a fix worked.

    `shared.causes` is ranked by how much of the loss each explains, and is empty if nothing stands out. Pass
    an example's trace id to `transcript` to read that run.
    """
    return reply(dict(await _call(context, explain_incident, incident_id)))


async def search(
    context: _Context,
    q: Annotated[
        _OptionalText,
        Field(description="An exact phrase in any case, a user id, a session id or the start of a trace id."),
    ] = "",
    where: _Conditions = (),
    user_id: _OptionalText = "",
    session_id: _OptionalText = "",
    tool: _OptionalText = "",
    error: Annotated[_OptionalText, Field(description="A type such as timeout or KeyError, or any.")] = "",
    symptom: Annotated[_OptionalText, Field(description="Such as refusal, or any.")] = "",
    score: Annotated[_OptionalText, Field(description="A test such as success<0.5 or verdict=fail.")] = "",
    finding: FindingKind | None = None,
    outcome: Outcome | None = None,
    pinned: bool | None = None,
    looping: Annotated[bool | None, Field(description="True for open runs that are in a loop now.")] = None,
    since: Since = None,
    until: Until = None,
    limit: _Limit = 10,
    cursor: Annotated[_OptionalText, Field(description="The `next` of the previous reply.")] = "",
) -> str:
    """Find runs, newest first. A run must match every argument that is given.

    With `q`, `not_searched` names the runs whose text was not kept, so no match is not proof of absence.
    A figure that is named in a run's `bounds` is not exact. Say so when you report it.
    """
    given = {"q": q.strip(), "user_id": user_id, "session_id": session_id, "cursor": cursor}
    repeatable = {"tool": tool, "error": error, "symptom": symptom, "score": score}
    query = RunQuery.model_validate(
        {name: value for name, value in given.items() if value}
        | {
            name: [value]
            for name, value in {**repeatable, "kind": finding, "outcome": outcome}.items()
            if value
        }
        | {"dimension": where, "pinned": pinned, "looping": looping}
        | {"since": since, "until": until, "limit": limit}
    )
    page = await _call(context, search_runs, query)
    matches = {match.trace_id: match for match in page.search.matches} if page.search else {}
    coverage = {"searched": page.search.searched, "not_searched": page.search.notes} if page.search else {}
    runs = [_run(run, matches.get(run.trace_id)) for run in page.items]
    return reply({"runs": runs, **coverage, "next": page.next})


def _run(run: Run, match: Match | None) -> dict[str, Any]:
    shown = run.model_dump(include=_RUN_FIELDS)
    shown["scores"] = [
        score.model_dump(include={"name", "value", "label", "failing"}) for score in run.scores
    ]
    shown["bounds"] = {figure: bound for figure, bound in run.bounds.items() if figure in _RUN_FIELDS}
    if match:
        found = match.excerpt
        shown |= {"matched_by": match.by, "text": found and found.before + found.match + found.after}
    return shown


async def transcript(
    context: _Context,
    trace_id: TraceId | None = None,
    session_id: _OptionalText = "",
    first_run: _Position = 0,
    first_turn: _Position = 0,
    turn_chars: Annotated[
        int, Field(ge=100, le=10_000, description="A longer turn loses its middle.")
    ] = 1000,
) -> str:
    """Read the conversation of one run, or of a whole session: each message, tool call and result, in order.

    Give `trace_id` or `session_id`. If `next` is not null, call again with its arguments added.
    """
    if bool(trace_id) == bool(session_id):
        raise ToolError("Give either trace_id or session_id.")
    if trace_id:
        runs, next_run, note = [await _call(context, get_transcript, trace_id)], None, None
    else:
        session = await _call(context, get_session_transcript, session_id, offset=first_run)
        runs, next_run, note = session.runs, session.next_offset, session.note
    following = None if next_run is None else {"first_run": next_run, "first_turn": 0}
    entries: list[dict[str, Any]] = []
    room = _TRANSCRIPT_CHARS
    for at, entry in enumerate(_entries(runs, turn_chars)):
        if at < first_turn:
            continue
        room -= len(as_json(entry)) + len('{"untrusted_text":}')
        if room < 0 and entries:
            following = {"first_run": first_run, "first_turn": at}
            break
        entries.append(entry)
    return reply({"turns": entries, "note": note, "next": following})


def _entries(runs: Sequence[Transcript], turn_chars: int) -> Iterator[dict[str, Any]]:
    """Yield a heading for each run, and then its turns."""
    for run in runs:
        yield run.model_dump(mode="json", include={"trace_id", "agent", "started_at", "note"})
        for turn in run.turns:
            tool = {"tool": turn.tool} if turn.tool else {}
            yield {"role": turn.role, **tool, "text": cut(turn.text, turn_chars)}


async def cohorts(
    context: _Context,
    metric: Annotated[
        Text, Field(description="Such as score:NAME, failure_rate, symptom_rate, loop_rate or cost_usd.")
    ] = "failure_rate",
    by: Annotated[tuple[Text, ...], Field(max_length=2, description="Such as model or tenant.")] = ("agent",),
    where: _Conditions = (),
    since: Since = None,
    until: Until = None,
    sort: CohortSort = "worst",
    limit: _Limit = 20,
) -> str:
    """Get a metric's mean and 95% interval for each value of one or two dimensions, over all closed runs.

    The default range is the last day. A score's `value` and interval are qualities from 0 (worst) to 1
    (best). `mean_score` is the same mean on the score's own scale. A `bound` says that a cost or a token
    count is not exact.
    """
    query = CohortQuery(
        metric=metric, by=list(by), where=list(where), since=since, until=until, sort=sort, limit=limit
    )
    found = await _call(context, list_cohorts, query)
    result = found.model_dump(exclude={"items": {"__all__": {"series"}}})
    for item in result["items"]:
        if found.unit and item["value"] is not None:
            item["mean_score"] = found.unit.value(item["value"])
    return reply(result)


async def compare(
    context: _Context,
    baseline: _Side,
    candidate: _Side,
    where: _Conditions = (),
    metrics: Annotated[tuple[Text, ...], Field(max_length=20, description="Those that decide.")] = (),
    margin: Annotated[float, Field(ge=0.001, le=1, description="The loss that a pass rules out.")] = MARGIN,
    since: Since = None,
    until: Until = None,
) -> str:
    """Test whether the candidate's runs are worse than the baseline's on the same work.

    The verdict is pass, regression or inconclusive. Scores are given as qualities from 0 (worst) to 1 (best).
    """
    sides = {"baseline": baseline, "candidate": candidate, "where": where}
    query = CompareQuery.model_validate(
        sides | {"metric": metrics, "margin": margin, "since": since, "until": until}
    )
    found = await _call(context, compare_cohorts, query)
    result = found.model_dump()
    # If the list is cut, the metrics that decided the verdict must stay.
    result["metrics"].sort(key=lambda metric: (not metric["gates"], metric["verdict"] != found.verdict))
    for metric in result["metrics"]:
        changed = [each for each in metric.pop("categories") if each["direction"] != "unclear"]
        metric["categories_that_differ"] = changed
    return reply(result)


async def coverage(
    context: _Context, agent: _OptionalText = "", since: Since = None, until: Until = None
) -> str:
    """Report what each agent's spans lack, which problems may be missed as a result, and how to fix that.

    The default range is the last day.
    """
    return reply(dict(await _call(context, get_coverage, since, until, agent or None)))


TOOLS = (incidents, explanation, search, transcript, cohorts, compare, coverage)
