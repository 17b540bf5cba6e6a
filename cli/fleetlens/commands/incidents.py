"""`fleetlens incidents`: list a running server's incidents, and show one with its explanation."""

import json as json_format
import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from fleetlens.commands import options
from fleetlens.commands.client import Client
from fleetlens.terminal import print_line, warn
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens_analytics.explanations.report import Explanation
    from fleetlens_api.models.incidents import Incident

app = typer.Typer(help="List and show a running server's incidents.", no_args_is_help=True)

_STYLES = {"critical": "red", "warning": "yellow"}


@app.command("list")
def list_incidents(
    include_ended: Annotated[bool, typer.Option("--all", help="Include those that have ended.")] = False,
    agent: Annotated[str | None, typer.Option(help="List only this agent's.", show_default=False)] = None,
    limit: options.Limit = 20,
    url: options.Url = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """List the ongoing incidents, newest first."""
    from fleetlens_api.models.base import Page
    from fleetlens_api.models.incidents import Incident

    query = {"status": [] if include_ended else ["open", "acknowledged"], "agent": agent, "limit": limit}
    page = Client(url, options.settings(config)).get(Page[Incident], "/incidents", query)
    if json:
        sys.stdout.write(page.model_dump_json() + "\n")
        return
    for incident in page.items:
        _print_heading(incident)
    if not page.items:
        print_line("No incidents." if include_ended else "No ongoing incidents.")
    if page.next:
        warn("There are more incidents. Raise --limit.")


@app.command("show")
def show_incident(
    incident_id: Annotated[str, typer.Argument(help="The id that `incidents list` prints.")],
    url: options.Url = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Show an incident and its explanation."""
    from fleetlens_analytics.explanations.report import Explanation
    from fleetlens_api.models.incidents import IncidentDetail

    if not re.fullmatch(r"[0-9a-f]{32}", incident_id):
        raise FleetlensError("An incident's id has 32 hex digits. See `fleetlens incidents list`.")
    client = Client(url, options.settings(config))
    incident = client.get(IncidentDetail, f"/incidents/{incident_id}")
    explanation = client.get(Explanation, f"/incidents/{incident_id}/explanation")
    if json:
        parts = {
            "incident": incident.model_dump(mode="json"),
            "explanation": explanation.model_dump(mode="json"),
        }
        sys.stdout.write(json_format.dumps(parts) + "\n")
        return
    _print_heading(incident)
    print_line(f"  {incident.summary}")
    for heading, lines in _sections(incident, explanation).items():
        if lines:
            print_line("")
            print_line(heading, "bold")
            for line in lines:
                print_line(f"  {line}")


def _print_heading(incident: "Incident") -> None:
    began = f"{incident.started_at:%Y-%m-%d %H:%M} UTC"
    print_line(f"{incident.id}  {incident.severity}, {incident.status}, began {began}")
    print_line(f"  {incident.title}", _STYLES.get(incident.severity))


def _sections(incident: "Incident", explanation: "Explanation") -> dict[str, list[str]]:
    changed = []
    for release in explanation.releases or ():
        cleared = release.suspected is False and not release.after_incident_opened
        changed.append(release.summary + " It is about as common in the healthy runs." * cleared)
        for edit in (release.prompt_diff and release.prompt_diff.edits) or ():
            changed += [f"  - {line}" for line in edit.removed.splitlines()]
            changed += [f"  + {line}" for line in edit.added.splitlines()]
    shared = []
    for cause in explanation.shared.causes if explanation.shared else ():
        shared.append(cause.summary)
        shared += [f"  {cause.text}"] if cause.text else []
        shared.append(f"  For example, run {cause.example.trace_id}")
    return {
        "Explanation": [explanation.summary, *explanation.notes],
        "What changed": changed,
        "What the bad runs share": shared or ([explanation.shared.summary] if explanation.shared else []),
        "Who is affected": [explanation.affected.summary] if explanation.affected else [],
        "Whether the fix worked": [explanation.fix.summary] if explanation.fix else [],
        "Example runs": incident.examples,
    }
