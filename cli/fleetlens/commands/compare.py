"""`fleetlens compare`: check whether one cohort of runs is worse than another, for example in CI."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from fleetlens.commands import options
from fleetlens.commands.client import Client
from fleetlens_core.clock import END_OF_TIME, from_datetime
from fleetlens_core.errors import FleetlensError

_EXIT_CODES = {"pass": 0, "regression": 1, "inconclusive": 3}


def compare(
    baseline: Annotated[list[str], options.conditions("Selects the runs to compare against.")],
    candidate: Annotated[list[str], options.conditions("Selects the runs to check.")],
    paths: Annotated[
        list[Path] | None,
        typer.Argument(help="Trace files or folders. Without any, a running server is asked."),
    ] = None,
    where: Annotated[list[str] | None, options.conditions("Limits both sides to these runs.")] = None,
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
    since: options.Since = None,
    until: options.Until = None,
    url: options.Url = None,
    config: options.Config = None,
    json: options.Json = False,
) -> None:
    """Check a release against a baseline. Exits with 1 if it is worse, or 3 if the data cannot tell."""
    settings = options.settings(config)
    if paths and url:
        raise FleetlensError("Give files or --url, not both.")
    from fleetlens.commands.compare_report import print_comparison
    from fleetlens_analytics.cohorts.compare.gate import MARGIN, Question
    from fleetlens_analytics.cohorts.compare.report import Comparison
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
        chosen = {"baseline": baseline, "candidate": candidate, "where": where, "metric": metric}
        client = Client(url, settings, remedy="Give trace files, start `fleetlens serve`")
        result = client.get(
            Comparison, "/compare", {**chosen, "margin": margin, "since": since, "until": until}
        )
    if json:
        sys.stdout.write(result.model_dump_json() + "\n")
    else:
        print_comparison(result)
    raise typer.Exit(_EXIT_CODES[result.verdict])
