"""The runs whose prompts the variants job reads."""

import polars as pl

from fleetlens_core.clock import HOUR
from fleetlens_core.model.note import ERASED
from fleetlens_core.model.prompt import PROMPT_VARIANT, PROMPTS
from fleetlens_core.queries.summaries import CLOSED, SINCE_HOUR, new_runs
from fleetlens_core.store import Store

HAS_PROMPTS = f"JSONHas(details, '{PROMPTS}')"
UNANSWERED = f"{HAS_PROMPTS} AND NOT JSONExtractBool(details, '{PROMPTS}', 'answered')"
"""True for a run whose prompts the variants job has not seen yet."""
ROLES = f"nullIf(JSONExtractUInt(details, '{PROMPTS}', 'roles'), 0)"

# Until the root span arrives, the run's agent and session may not be known.
_READY = f"is_run AND (has_root OR {CLOSED}) AND {HAS_PROMPTS}"
_SEARCH_LIMITS = {"max_execution_time": 600}


def latest_answered(store: Store, since: int, limit_each: int, limit: int) -> pl.DataFrame:
    """Return the latest runs that the job has seen, up to `limit_each` for each agent, as `new_runs` does."""
    clauses = (
        f"FROM runs WHERE {SINCE_HOUR} AND {_READY} AND NOT ({UNANSWERED})"
        f" ORDER BY started_at DESC LIMIT {limit_each:d} BY agent LIMIT {limit:d}"
    )
    return new_runs.read(store, clauses, {"hour": since // HOUR})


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
