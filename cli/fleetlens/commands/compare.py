"""`fleetlens compare`."""

import sys
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from fleetlens.commands import options
from fleetlens_core.clock import from_datetime
from fleetlens_core.errors import FleetlensError

_EXIT_CODES = {"pass": 0, "regression": 1, "inconclusive": 3}


def _pairs(purpose: str) -> Any:
    return typer.Option(metavar="DIM=VALUE", help=f"{purpose} May be repeated.", show_default=False)


def _time(purpose: str) -> Any:
    return typer.Option(parser=datetime.fromisoformat, metavar="TIME", help=purpose, show_default=False)


def compare(
    baseline: Annotated[list[str], _pairs("The runs to compare with.")],
    candidate: Annotated[list[str], _pairs("The runs to judge.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="OTLP files or folders. Without any, a running server is asked."),
    ] = None,
    where: Annotated[list[str] | None, _pairs("Narrows both sides.")] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(help="A metric that gates. May be repeated.", show_default="scores and failure_rate"),
    ] = None,
    margin: Annotated[
        float | None,
        typer.Option(
            min=0.001, max=1, help="The overall loss that a pass has to rule out.", show_default="0.1"
        ),
    ] = None,
    since: Annotated[datetime | None, _time("Only runs that started from this time on (RFC 3339).")] = None,
    until: Annotated[datetime | None, _time("Only runs that started before this time.")] = None,
    url: Annotated[
        str | None,
        typer.Option(
            help="The server. Its token is read from FLEETLENS_TOKEN.",
            show_default="the configured host and port",
        ),
    ] = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Gate a release. Exits with 1 if the candidate is worse, and with 3 if there is too little data."""
    settings = options.settings(config)
    if paths and url:
        raise FleetlensError("Give files or --url, not both.")
    from fleetlens.comparison import print_comparison
    from fleetlens_analytics.alerts.links import address
    from fleetlens_analytics.cohorts.compare.gate import MARGIN, Question
    from fleetlens_analytics.cohorts.compare.runs import check_question, compare_stored
    from fleetlens_analytics.cohorts.selection import LATEST, parse_cohort

    sides, scope = (parse_cohort(baseline), parse_cohort(candidate)), parse_cohort(where or ())
    question = Question(*sides, metric or (), margin or MARGIN, settings.cohorts)
    start = min(max(from_datetime(since), 0), LATEST) if since else 0
    end = min(max(from_datetime(until), 0), LATEST) if until else LATEST
    if start > end:
        raise FleetlensError("--since must not be later than --until.")
    if paths:
        from fleetlens.replay.replay import replayed

        check_question(question, scope, settings)
        with replayed(paths, settings) as store:
            result = compare_stored(store, settings, question, where=scope, since=start, until=end)
    else:
        from fleetlens.remote import ask_comparison

        asked = {
            "baseline": baseline,
            "candidate": candidate,
            "where": where,
            "metric": metric,
            "margin": margin,
        }
        moments = {"since": since and since.isoformat(), "until": until and until.isoformat()}
        query = {name: value for name, value in (asked | moments).items() if value}
        result = ask_comparison(url or address(settings, settings.port), query)
    if json:
        sys.stdout.write(result.model_dump_json() + "\n")
    else:
        print_comparison(result)
    raise typer.Exit(_EXIT_CODES[result.verdict])
