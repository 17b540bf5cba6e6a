"""`fleetlens compare`: check whether one cohort of runs is worse than another, for example in CI."""

import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetlens.commands import options
from fleetlens_core.clock import END_OF_TIME, from_datetime
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens_analytics.cohorts.compare.report import Comparison

_TOKEN_VARIABLE = "FLEETLENS_TOKEN"
_TIMEOUT_SECONDS = 120
_EXIT_CODES = {"pass": 0, "regression": 1, "inconclusive": 3}


def _dimension_option(purpose: str) -> Any:
    return typer.Option(metavar="DIM=VALUE", help=f"{purpose} May be repeated.", show_default=False)


def _time_option(purpose: str) -> Any:
    return typer.Option(parser=datetime.fromisoformat, metavar="TIME", help=purpose, show_default=False)


def compare(
    baseline: Annotated[list[str], _dimension_option("Selects the runs to compare against.")],
    candidate: Annotated[list[str], _dimension_option("Selects the runs to check.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="OTLP files or folders. Without any, a running server is asked."),
    ] = None,
    where: Annotated[list[str] | None, _dimension_option("Limits both sides to these runs.")] = None,
    metric: Annotated[
        list[str] | None,
        typer.Option(
            help="A metric that decides the result. May be repeated.",
            show_default="failure_rate, and the scores or else symptom_rate",
        ),
    ] = None,
    margin: Annotated[
        float | None,
        typer.Option(
            min=0.001,
            max=1,
            help="To pass, the data must rule out an overall loss of this size.",
            show_default="0.1",
        ),
    ] = None,
    since: Annotated[
        datetime | None, _time_option("Use only runs that started at or after this time (RFC 3339).")
    ] = None,
    until: Annotated[datetime | None, _time_option("Use only runs that started before this time.")] = None,
    url: Annotated[
        str | None,
        typer.Option(
            help="The server to ask. The token is read from FLEETLENS_TOKEN.",
            show_default="the configured host and port",
        ),
    ] = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Check a release against a baseline. Exits with 1 if it is worse, or 3 if the data cannot tell."""
    settings = options.settings(config)
    if paths and url:
        raise FleetlensError("Give files or --url, not both.")
    from fleetlens.commands.compare_report import print_comparison
    from fleetlens_analytics.alerts.links import address
    from fleetlens_analytics.cohorts.compare.gate import MARGIN, Question
    from fleetlens_analytics.cohorts.compare.runs import check_question, compare_stored
    from fleetlens_analytics.cohorts.selection import parse_cohort

    sides, scope = (parse_cohort(baseline), parse_cohort(candidate)), parse_cohort(where or ())
    question = Question(*sides, metric or (), margin or MARGIN, settings.cohorts)
    start = min(max(from_datetime(since), 0), END_OF_TIME) if since else 0
    end = min(max(from_datetime(until), 0), END_OF_TIME) if until else END_OF_TIME
    if start > end:
        raise FleetlensError("--since must not be later than --until.")
    if paths:
        from fleetlens.replay.from_files import replay_files
        from fleetlens_analytics.judges.files import FileSample, describe_usage
        from fleetlens_core.queries.summaries.cohorts import Selection

        check_question(question, scope, settings)
        with replay_files(paths, settings, FileSample(Selection(start, end, scope), sides)) as store:
            result = compare_stored(store, settings, question, where=scope, since=start, until=end)
            result.warnings += describe_usage(store, settings)
    else:
        selection = {
            "baseline": baseline,
            "candidate": candidate,
            "where": where,
            "metric": metric,
            "margin": margin,
        }
        times = {"since": since and since.isoformat(), "until": until and until.isoformat()}
        query = {name: value for name, value in (selection | times).items() if value}
        result = _ask_server(url or address(settings, settings.port), query)
    if json:
        sys.stdout.write(result.model_dump_json() + "\n")
    else:
        print_comparison(result)
    raise typer.Exit(_EXIT_CODES[result.verdict])


def _ask_server(url: str, query: dict[str, Any]) -> "Comparison":
    """Ask a running server for the comparison.

    Every failure must be a `FleetlensError`. Any other error would exit with 1, which means a regression.
    """
    import httpx

    from fleetlens_analytics.cohorts.compare.report import Comparison

    token = os.environ.get(_TOKEN_VARIABLE, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise FleetlensError(f"{_TOKEN_VARIABLE} must hold one token and nothing else.")
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        address = f"{url.rstrip('/')}/api/v1/compare"
        response = httpx.get(address, params=query, headers=headers, timeout=_TIMEOUT_SECONDS)
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        remedy = "Give trace files, start `fleetlens serve`, or set --url"
        raise FleetlensError(f"Cannot reach a server at {url}. {remedy}. Cause: {error}") from error
    try:
        if response.is_success:
            return Comparison.model_validate_json(response.content)
        message = response.json()["error"]["message"]
    except (ValueError, KeyError, TypeError) as error:
        raise FleetlensError(
            f"{url} does not look like a Fleetlens server (HTTP {response.status_code})."
        ) from error
    raise FleetlensError(f"{message}{f' Set {_TOKEN_VARIABLE}.' if response.status_code == 401 else ''}")
