"""`fleetlens compare`."""

import os
import sys
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fleetlens.commands import options
from fleetlens_core.clock import from_datetime
from fleetlens_core.errors import FleetlensError
from fleetlens_core.settings import Settings
from fleetlens_core.settings.load import load_settings

if TYPE_CHECKING:
    from fleetlens_analytics.cohorts.compare.report import Comparison

_EXIT_CODES = {"pass": 0, "regression": 1, "inconclusive": 3}
_TOKEN = "FLEETLENS_TOKEN"
_TIMEOUT_SECONDS = 120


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
            help=f"The server. Its token is read from {_TOKEN}.", show_default="the configured host and port"
        ),
    ] = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Gate a release. Exits with 1 if the candidate is worse, and with 3 if there is too little data."""
    settings = load_settings(config)
    if paths and url:
        raise FleetlensError("Give files or --url, not both.")
    from fleetlens.comparison import print_comparison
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
        from fleetlens.replay import replayed

        check_question(question, scope, settings)
        with replayed(paths, settings) as store:
            result = compare_stored(store, settings, question, where=scope, since=start, until=end)
    else:
        asked = {
            "baseline": baseline,
            "candidate": candidate,
            "where": where,
            "metric": metric,
            "margin": margin,
        }
        moments = {"since": since and since.isoformat(), "until": until and until.isoformat()}
        result = _ask(url or _own_url(settings), {k: v for k, v in (asked | moments).items() if v})
    if json:
        sys.stdout.write(result.model_dump_json() + "\n")
    else:
        print_comparison(result)
    raise typer.Exit(_EXIT_CODES[result.verdict])


def _own_url(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    return f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"


def _ask(url: str, query: dict[str, Any]) -> "Comparison":
    """Every failure is a `FleetlensError`, since any other would exit with 1 and read as a regression."""
    import httpx

    from fleetlens_analytics.cohorts.compare.report import Comparison

    token = os.environ.get(_TOKEN, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise FleetlensError(f"{_TOKEN} must hold one token and nothing else.")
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
        raise FleetlensError(f"{url} answered {response.status_code}, and not as Fleetlens does.") from error
    raise FleetlensError(f"{message}{f' Set {_TOKEN}.' if response.status_code == 401 else ''}")
