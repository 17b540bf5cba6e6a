"""`fleetlens runs`: list or search a running server's runs, and show one with its conversation."""

import json as json_format
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetlens.commands import options
from fleetlens.commands.client import Client, NotFoundError
from fleetlens.terminal import print_line, warn
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens_api.models.runs import Run

app = typer.Typer(help="List, search and show a running server's runs.", no_args_is_help=True)


def _filter(purpose: str) -> Any:
    return typer.Option(help=purpose, show_default=False)


@app.command("list")
def list_runs(
    text: Annotated[
        str | None, typer.Argument(help="A phrase, a user, a session or the start of a trace id.")
    ] = None,
    where: Annotated[list[str] | None, options.conditions("Such as agent=support.")] = None,
    user: Annotated[str | None, _filter("Runs of this end user.")] = None,
    session: Annotated[str | None, _filter("Runs of this session.")] = None,
    tool: Annotated[str | None, _filter("Runs that called this tool.")] = None,
    error: Annotated[str | None, _filter("Runs with an error of this type, or `any`.")] = None,
    symptom: Annotated[str | None, _filter("Runs with this symptom, or `any`.")] = None,
    score: Annotated[str | None, _filter("A test such as 'success<0.5'.")] = None,
    pinned: Annotated[bool, typer.Option("--pinned", help="Pinned runs.")] = False,
    looping: Annotated[bool, typer.Option("--looping", help="Runs that are in a loop now.")] = False,
    since: options.Since = None,
    until: options.Until = None,
    limit: options.Limit = 20,
    url: options.Url = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """List the runs that match everything given, newest first."""
    from fleetlens_api.models.search import RunPage

    query = {
        **{"q": text, "dimension": where, "user_id": user, "session_id": session, "tool": tool},
        **{"error": error, "symptom": symptom, "score": score, "pinned": pinned, "looping": looping},
        **{"since": since, "until": until, "limit": limit},
    }
    page = Client(url, options.settings(config)).get(RunPage, "/runs", query)
    if json:
        sys.stdout.write(page.model_dump_json() + "\n")
        return
    excerpts = {match.trace_id: match.excerpt for match in page.search.matches} if page.search else {}
    for run in page.items:
        _print_heading(run)
        if found := excerpts.get(run.trace_id):
            print_line(f"  {found.before}{found.match}{found.after}")
    if not page.items:
        print_line("No run matches.")
    for note in page.search.notes if page.search else ():
        warn(note)
    if page.next and len(page.items) == limit:
        warn("There are more runs. Raise --limit, or add a filter.")


@app.command("show")
def show_run(
    trace_id: Annotated[str, typer.Argument(help="A trace id, or its start.")],
    url: options.Url = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Show a run and its conversation."""
    from fleetlens_api.models.search import Transcript

    client = Client(url, options.settings(config))
    run = _find_run(client, trace_id)
    try:
        transcript = client.get(Transcript, f"/runs/{run.trace_id}/transcript")
    except NotFoundError as error:
        transcript = None
        warn(str(error))
    if json:
        parts = {
            "run": run.model_dump(mode="json"),
            "transcript": transcript and transcript.model_dump(mode="json"),
        }
        sys.stdout.write(json_format.dumps(parts) + "\n")
        return
    _print_heading(run)
    _print_facts(run)
    for turn in transcript.turns if transcript else ():
        print_line("")
        print_line(f"{turn.role.replace('_', ' ')} {turn.tool or ''}".strip(), "bold")
        for line in turn.text.splitlines():
            print_line(f"  {line}")
    if transcript and transcript.note:
        warn(transcript.note)


def _find_run(client: Client, trace_id: str) -> "Run":
    from fleetlens_api.models.runs import Run
    from fleetlens_api.models.search import RunPage

    if not re.fullmatch(r"[0-9a-fA-F]{1,32}", trace_id):
        raise FleetlensError("A trace id has up to 32 hex digits. To search, use `fleetlens runs list TEXT`.")
    if len(trace_id) == 32:
        return client.get(Run, f"/runs/{trace_id}")
    runs = client.get(RunPage, "/runs", {"trace_prefix": trace_id, "limit": 2}).items
    if len(runs) != 1:
        raise FleetlensError(f"{'More than one' if runs else 'No'} run's id starts with {trace_id}.")
    return runs[0]


def _print_heading(run: "Run") -> None:
    status = ", ".join([run.outcome or run.state, *run.finding_kinds, *(run.symptoms or ())])
    print_line(f"{run.trace_id}  {run.started_at:%Y-%m-%d %H:%M:%S} UTC  {run.agent or '-'}  {status}")


def _figure(run: "Run", name: str, form: str) -> str | None:
    """Format a count or the cost. One that is not exact comes with its bound and the reason."""
    from fleetlens_core.model.certainty import qualified

    value, inexact = getattr(run, name), run.bounds.get(name)
    text = None if value is None else form.format(value)
    return f"{qualified(text or 'unknown', inexact.bound)}. {inexact.reason}" if inexact else text


def _print_facts(run: "Run") -> None:
    facts = {
        "session": run.session_id,
        "user": run.user_id,
        "model": run.model,
        "failure": run.failure_reason,
        "duration": f"{run.duration_seconds:,.1f} s",
        "model calls": _figure(run, "llm_calls", "{:,}"),
        "tool calls": _figure(run, "tool_calls", "{:,}"),
        "cost": _figure(run, "cost_usd", "${:,.4f}"),
    }
    scores = [(f"score {score.name}", score.label or score.value) for score in run.scores]
    for name, value in (*facts.items(), *scores):
        if value is not None:
            print_line(f"  {name}: {value}")
