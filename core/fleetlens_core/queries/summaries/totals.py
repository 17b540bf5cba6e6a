"""Totals over every run, for the reports of `analyze` and the demo. Use these only on a small store."""

from typing import Any, NamedTuple

from fleetlens_core.model.certainty import Bound, bound_of_sum
from fleetlens_core.queries.summaries import KNOWN_LLM_CALLS, may_be_high, may_be_low
from fleetlens_core.store import Store

_SUMMED = ("llm_calls", "tool_calls", "input_tokens", "output_tokens", "cost_usd")


class Totals(NamedTuple):
    runs: int
    incomplete_runs: int
    other_traces: int
    """Traces that are not runs, because they have no GenAI step."""
    spans: int


class AgentTotals(NamedTuple):
    agent: str
    runs: int
    failed_runs: int
    sums: dict[str, "Sum"]
    """By field of a run: calls, tool calls, tokens in and out, and cost."""


class Sum(NamedTuple):
    value: float | None
    """None if none of the agent's runs has the figure."""
    bound: Bound | None


def read_totals(store: Store) -> Totals:
    [row] = store.rows(
        "SELECT countIf(is_run), countIf(is_run AND state = 'incomplete'), countIf(NOT is_run), sum(spans)"
        " FROM summaries FINAL"
    )
    return Totals(*row)


def totals_by_agent(store: Store, limit: int) -> list[AgentTotals]:
    """Return the totals of the agents with the most runs."""
    columns = {name: KNOWN_LLM_CALLS if name == "llm_calls" else name for name in _SUMMED}
    # A run that called a model and lacks the figure is missing from the sum.
    called = "(llm_calls > 0 OR bounds['llm_calls'] = 'unknown')"
    sums = ", ".join(
        f"sum({value}), max({may_be_low(name)} OR ({value} IS NULL AND {called})), max({may_be_high(name)})"
        for name, value in columns.items()
    )
    rows = store.rows(
        f"SELECT agent, count() AS runs, countIf(outcome = 'failed'), {sums}"
        " FROM runs GROUP BY agent ORDER BY runs DESC, agent LIMIT {limit:UInt32}",
        {"limit": limit},
    )
    return [AgentTotals(agent, runs, failed, _sums(figures)) for agent, runs, failed, *figures in rows]


def _sums(figures: list[Any]) -> dict[str, Sum]:
    return {
        name: Sum(value, None if value is None else bound_of_sum(low, high))
        for name, value, low, high in zip(_SUMMED, figures[::3], figures[1::3], figures[2::3], strict=True)
    }


def all_run_keys(store: Store) -> list[tuple[str, int]]:
    """Return the trace id and `first_seen` time of every run, in the order in which the runs started."""
    return store.rows("SELECT trace_id, first_seen FROM runs ORDER BY started_at, trace_id")
