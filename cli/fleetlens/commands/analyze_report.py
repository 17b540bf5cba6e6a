"""What `fleetlens analyze` prints: a report for people, or the runs and findings as JSON."""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator

from pydantic import BaseModel
from rich import box
from rich.table import Table
from rich.text import Text

from fleetlens.commands.analyze_findings import print_findings
from fleetlens.commands.analyze_prompts import print_prompt_changes
from fleetlens.terminal import out, print_indented, printable
from fleetlens_analytics.coverage.ids_in_names import IdInName
from fleetlens_analytics.coverage.report import AgentCoverage, BlindSpot, Coverage, coverage
from fleetlens_core.model.certainty import SUM_REASONS, Bound, qualified
from fleetlens_core.model.run import Run
from fleetlens_core.model.symptom import description
from fleetlens_core.model.verdict import Verdict
from fleetlens_core.queries.findings import all_findings
from fleetlens_core.queries.summaries import read_summaries
from fleetlens_core.queries.summaries.symptoms import symptom_totals
from fleetlens_core.queries.summaries.totals import Sum, all_run_keys, read_totals, totals_by_agent
from fleetlens_core.queries.verdicts import read_verdicts
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks

_MAX_AGENTS = 30
_AGENTS_NAMED = 3
_ONLY_LOGS = (
    "The files have only log records. Runs are built from the log events of Claude Code, Codex and Gemini"
    " CLI, and none of their prompts or calls is here. Any other agent must export its traces too."
)
_SIGNS = {Bound.AT_LEAST: ">=", Bound.AT_MOST: "<=", Bound.ESTIMATE: "~"}


def print_json(store: Store, judges: Iterable[BaseModel] = ()) -> None:
    # Imported here so that the text report does not have to build the API's models.
    from fleetlens_api.models import finding_model, run_model

    _write_list('{"runs": ', (run_model(run, verdict) for run, verdict in _runs(store)))
    _write_list(', "findings": ', map(finding_model, all_findings(store)))
    _write_list(', "judges": ', judges)
    sys.stdout.buffer.write(b"}\n")


def _write_list(prefix: str, items: Iterable[BaseModel]) -> None:
    """Write a JSON array one item at a time, so that the output is never in memory all at once."""
    write = sys.stdout.buffer.write
    write(f"{prefix}[".encode())
    for index, item in enumerate(items):
        write((b",\n" if index else b"\n") + item.model_dump_json().encode())
    write(b"]")


def _runs(store: Store) -> Iterator[tuple[Run, Verdict | None]]:
    for chunk in in_chunks(all_run_keys(store)):
        keys = dict(chunk)
        runs = read_summaries(store, keys)
        verdicts = read_verdicts(store, keys)
        yield from ((runs[trace_id], verdicts.get(trace_id)) for trace_id in keys)


def print_text(store: Store, settings: Settings) -> None:
    runs, _, others, spans = read_totals(store)
    also = f", and {_count(others, 'trace')} with no GenAI spans or only copies" if others else ""
    out.print(f"{_count(spans, 'span')} in {_count(runs, 'run')}{also}", style="bold")
    if not spans:
        print_indented(_ONLY_LOGS, 2, "yellow")
    if runs:
        _print_agents(store)
        _print_symptoms(store, runs)
        print_findings(store, findings := all_findings(store))
        print_prompt_changes(store, findings)
    report = coverage(store, settings)
    _print_coverage(report.agents)
    _print_ids_in_names(report.ids_in_names)
    _print_set_up(report, has_runs=bool(runs))


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _print_agents(store: Store) -> None:
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    table.add_column("Agent", overflow="fold")
    for heading in ("Runs", "Failed", "Calls", "Tools", "Tokens in", "Out", "USD"):
        table.add_column(heading, justify="right", no_wrap=True)
    agents = totals_by_agent(store, _MAX_AGENTS)
    for agent, runs, failed, sums in agents:
        figures = (_figure(each, places=2 if name == "cost_usd" else 0) for name, each in sums.items())
        table.add_row(Text(printable(agent)), f"{runs:,}", f"{failed:,}", *figures)
    if table.row_count == _MAX_AGENTS:
        table.caption = f"The {_MAX_AGENTS} agents with the most runs"
    out.print(table)
    bounds = {each.bound for agent in agents for each in agent.sums.values()}
    for bound in (bound for bound in _SIGNS if bound in bounds):
        print_indented(
            f"{_SIGNS[bound]} means {qualified('', bound).strip()}. {SUM_REASONS[bound]}", 2, "dim"
        )
    if bounds - {None}:
        out.print()


def _figure(total: Sum, places: int) -> str:
    if total.value is None:
        return "unknown"
    if places and 0 < total.value < 10**-places:  # it must not look free
        places *= 2
    return f"{_SIGNS[total.bound] if total.bound else ''}{total.value:,.{places}f}"


def _print_symptoms(store: Store, runs: int) -> None:
    shown, affected, counts = symptom_totals(store)
    if shown:
        out.print(f"Symptoms: {affected:,} of {_count(shown, 'run')} ({affected / shown:.1%})", style="bold")
    if shown < runs:
        out.print(f"Symptoms are not fully known for {_count(runs - shown, 'run')}.", style="dim")
    for name, count in sorted(counts.items(), key=lambda item: (-item[1], item[0])):
        print_indented(f"{name}: {_count(count, 'run')} in which {description(name)}", 2)
    out.print()


def _print_coverage(agents: list[AgentCoverage]) -> None:
    """Print each blind spot once, with the agents that have it."""
    spots: dict[tuple[str, str], list[tuple[AgentCoverage, BlindSpot]]] = defaultdict(list)
    for agent in agents:
        for spot in agent.blind_spots:
            spots[spot.problem, spot.fix].append((agent, spot))
    if spots:
        out.print("\nWhat is missing from the traces", style="bold")
    for (problem, fix), affected in spots.items():
        named = [
            f"{agent.agent} ({spot.runs:,} of {agent.runs:,})" for agent, spot in affected[:_AGENTS_NAMED]
        ]
        more = f" and {len(affected) - _AGENTS_NAMED} more" if len(affected) > _AGENTS_NAMED else ""
        print_indented(problem, 2, "yellow")
        print_indented(f"Runs: {', '.join(named)}{more}", 4)
        if blinds := affected[0][1].blinds:
            print_indented(f"Affects: {', '.join(blinds)}", 4)
        print_indented(f"Fix: {fix}", 4)


def _print_ids_in_names(problems: list[IdInName]) -> None:
    if problems:
        out.print("\nIds in names", style="bold")
    for each in problems:
        print_indented(each.problem, 2, "yellow")
        print_indented(f"Example: {each.example_name}, trace {each.example}", 4)
        print_indented(f"Fix: {each.fix}", 4)


def _print_set_up(report: Coverage, *, has_runs: bool) -> None:
    if report.unused_ceilings and has_runs:
        out.print("\nUnused ceilings", style="bold")
        print_indented(f"No run has these agents: {', '.join(report.unused_ceilings)}", 2, "yellow")
    if mappings := report.unused_mappings:
        out.print("\nUnused mappings", style="bold")
        for mapping in mappings:
            print_indented(mapping.problem, 2, "yellow")
    if services := report.unrecognised_services:
        out.print("\nServices that are not analysed", style="bold")
        for each in services[:_MAX_AGENTS]:
            print_indented(
                f"{each.service or '(none)'}: {_count(each.traces, 'trace')}, such as {each.example}", 2
            )
        print_indented(f"{services[0].problem} {services[0].fix}", 2, "yellow")
