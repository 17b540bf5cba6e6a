"""The runs whose prompts the variants job reads."""

from collections.abc import Sequence

import msgspec

from fleetlens_core.clock import HOUR
from fleetlens_core.model import Row
from fleetlens_core.model.note import ERASED
from fleetlens_core.model.owners import Owners
from fleetlens_core.model.prompt import PROMPT_VARIANT, PROMPTS, RunPrompts
from fleetlens_core.queries.common import IN_BATCHES
from fleetlens_core.queries.summaries import CLOSED, LATEST_REVISION, SINCE_HOUR
from fleetlens_core.store import Store

HAS_PROMPTS = f"JSONHas(details, '{PROMPTS}')"
UNANSWERED = f"{HAS_PROMPTS} AND NOT JSONExtractBool(details, '{PROMPTS}', 'answered')"
"""True for a run whose prompts the variants job has not seen yet."""
ROLES = f"nullIf(JSONExtractUInt(details, '{PROMPTS}', 'roles'), 0)"

# Until the root span arrives, the run's agent and session may not be known.
_READY = f"is_run AND (has_root OR {CLOSED}) AND {HAS_PROMPTS}"
_SEARCH_LIMITS = {"max_execution_time": 600}


class _Details(msgspec.Struct):
    prompts: RunPrompts


class PromptRun(Row, kw_only=True):
    json_fields = ("details",)

    trace_id: str
    agent: str
    session_id: str
    dimensions: dict[str, str]
    owners: Owners
    started_at: int
    first_batch: str
    last_batch: str
    details: _Details


def unanswered_in_batches(store: Store, batch_ids: Sequence[str]) -> list[PromptRun]:
    clauses = f"FROM summaries WHERE {IN_BATCHES} AND {_READY} AND {UNANSWERED} {LATEST_REVISION}"
    return store.select(PromptRun, clauses, {"ids": list(batch_ids)})


def latest_answered(store: Store, since: int, limit_each: int, limit: int) -> list[PromptRun]:
    """Return the latest runs that the job has seen, up to `limit_each` for each agent."""
    clauses = (
        f"FROM runs WHERE {SINCE_HOUR} AND {_READY} AND NOT ({UNANSWERED})"
        f" ORDER BY started_at DESC LIMIT {limit_each:d} BY agent LIMIT {limit:d}"
    )
    return store.select(PromptRun, clauses, {"hour": since // HOUR})


def latest_with_roles(store: Store, agent: str, variant: str, roles: int) -> str:
    """Return the id of the latest trace that used these roles of the variant and is not erased, or ""."""
    rows = store.rows(
        f"SELECT trace_id FROM runs WHERE agent = {{agent:String}}"
        f" AND dimensions['{PROMPT_VARIANT}'] = {{variant:String}} AND {ROLES} = {roles:d}"
        f" AND trace_id NOT IN (SELECT trace_id FROM notes WHERE kind = '{ERASED}')"
        " ORDER BY started_at DESC LIMIT 1",
        {"agent": agent, "variant": variant},
        _SEARCH_LIMITS,
    )
    return str(rows[0][0]) if rows else ""
