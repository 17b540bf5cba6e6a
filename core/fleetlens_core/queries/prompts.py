"""The `prompts` table, with each batch's distinct prompts, and `prompt_variants`, with each agent's."""

from collections.abc import Iterable, Sequence

import pyarrow as pa

from fleetlens_core.clock import HOUR
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.note import ERASED
from fleetlens_core.model.prompt import PROMPT_CHANGE, AgentVariants
from fleetlens_core.queries.common import OF_TRACES
from fleetlens_core.store import Store, Values, in_chunks

_PROMPTS_PER_QUERY = 500
_MAX_AGENTS = 20_000


def insert_prompts(store: Store, rows: pa.Table, batch_id: str) -> None:
    """Insert rows that already have a `batch_id` column. A repeat of the same batch is skipped."""
    store.insert_arrow("prompts", rows, batch_id)


def prompt_texts(store: Store, ids: Iterable[int], first_batch: str, last_batch: str) -> dict[int, str]:
    """Return the texts that a range of batches holds for these ids. Dropped and erased ones are missing."""
    sql = (
        "SELECT id, text FROM prompts WHERE batch_id BETWEEN {first:String} AND {last:String}"
        " AND id IN {ids:Array(UInt64)} LIMIT 1 BY id"
    )
    return {
        prompt_id: text
        for chunk in in_chunks(ids, _PROMPTS_PER_QUERY)
        for prompt_id, text in store.rows(sql, {"first": first_batch, "last": last_batch, "ids": chunk})
    }


def drop_prompts_before(store: Store, instant: int) -> None:
    """Drop each hour of prompts that ended before `instant`."""
    sql = f"SELECT DISTINCT intDiv(inserted_at, {HOUR}) FROM prompts WHERE inserted_at < {{before:Int64}}"
    for (hour,) in store.rows(sql, {"before": instant // HOUR * HOUR}):
        store.drop_partition("prompts", hour)


def save_variants(store: Store, agents: Sequence[AgentVariants]) -> None:
    store.insert("prompt_variants", agents)


def all_variants(store: Store) -> list[AgentVariants]:
    clauses = f"FROM prompt_variants FINAL WHERE templates != '[]' ORDER BY version DESC LIMIT {_MAX_AGENTS}"
    return store.select(AgentVariants, clauses)


def agents_with_variants(store: Store, limit: int, limits: Values = None) -> list[str]:
    sql = f"SELECT DISTINCT agent FROM prompt_variants ORDER BY agent LIMIT {limit:d}"
    return [agent for (agent,) in store.rows(sql, None, limits)]


def variants_of_agent(store: Store, agent: str, limits: Values = None) -> AgentVariants | None:
    clauses = "FROM prompt_variants FINAL WHERE agent = {agent:String}"
    return next(iter(store.select(AgentVariants, clauses, {"agent": agent}, limits)), None)


def erased_among(store: Store, trace_ids: Iterable[str]) -> set[str]:
    sql = f"SELECT DISTINCT trace_id FROM notes WHERE {OF_TRACES} AND kind = '{ERASED}'"
    return {trace_id for ids in in_chunks(trace_ids) for (trace_id,) in store.rows(sql, {"ids": ids})}


def delete_replaced_variants(store: Store, agent: str) -> None:
    """Delete the agent's earlier rows, which would otherwise stay until ClickHouse merges them."""
    of_agent, values = "agent = {agent:String}", {"agent": agent}
    latest = store.scalar(f"SELECT max(version) FROM prompt_variants WHERE {of_agent}", values)
    store.delete("prompt_variants", f"{of_agent} AND version < {latest:d}", values)


def findings_with_prompt_text(store: Store, limit: int) -> list[Finding]:
    """Return a version of a finding for each diff that it has had, if the diff has text."""
    return store.select(
        Finding,
        f"FROM findings WHERE trace_id = '' AND JSONLength(evidence, '{PROMPT_CHANGE}', 'edits') > 0"
        f" ORDER BY version DESC LIMIT 1 BY id, JSONExtractRaw(evidence, '{PROMPT_CHANGE}') LIMIT {limit:d}",
    )


def delete_replaced_findings(store: Store, finding_ids: Iterable[str], version: int) -> None:
    condition = f"trace_id = '' AND id IN {{ids:Array(String)}} AND version < {version:d}"
    store.delete("findings", condition, {"ids": list(finding_ids)})
