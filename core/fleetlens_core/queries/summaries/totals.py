"""Totals over every run, for the reports of `analyze` and the demo. Use these only on a small store."""

from typing import NamedTuple

from fleetlens_core.store import Store


class Totals(NamedTuple):
    runs: int
    incomplete_runs: int
    other_traces: int
    """Traces that are not runs, because they have no GenAI step."""
    spans: int


class AgentTotals(NamedTuple):
    """A sum is None if none of the agent's runs has that figure."""

    agent: str
    runs: int
    failed_runs: int
    llm_calls: int
    tool_calls: int
    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    unpriced_runs: int
    """Runs that called a model but have no cost, so they are missing from `cost_usd`."""


def read_totals(store: Store) -> Totals:
    [row] = store.rows(
        "SELECT countIf(is_run), countIf(is_run AND state = 'incomplete'), countIf(NOT is_run), sum(spans)"
        " FROM summaries FINAL"
    )
    return Totals(*row)


def totals_by_agent(store: Store, limit: int) -> list[AgentTotals]:
    """Return the totals of the agents with the most runs."""
    rows = store.rows(
        "SELECT agent, count() AS runs, countIf(outcome = 'failed'), sum(llm_calls), sum(tool_calls),"
        " sum(input_tokens), sum(output_tokens), sum(cost_usd), countIf(cost_usd IS NULL AND llm_calls > 0)"
        " FROM runs GROUP BY agent ORDER BY runs DESC, agent LIMIT {limit:UInt32}",
        {"limit": limit},
    )
    return [AgentTotals(*row) for row in rows]


def all_run_keys(store: Store) -> list[tuple[str, int]]:
    """Return the trace id and `first_seen` time of every run, in the order in which the runs started."""
    return store.rows("SELECT trace_id, first_seen FROM runs ORDER BY started_at, trace_id")
