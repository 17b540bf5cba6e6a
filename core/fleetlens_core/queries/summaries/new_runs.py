"""The facts that the leader's jobs need about every new summary, read in one statement."""

from collections.abc import Sequence

import polars as pl

from fleetlens_core.model.blame import DETAILS as BLAME
from fleetlens_core.model.loop import SESSION_ROUND
from fleetlens_core.model.prompt import PROMPTS, TAGS
from fleetlens_core.model.symptom import FIRST_REQUEST, SYMPTOM, Symptom
from fleetlens_core.queries.common import IN_BATCHES
from fleetlens_core.queries.summaries import CLOSED
from fleetlens_core.queries.summaries.labelled_runs import MESSAGE_LABEL, SPLIT_LABEL
from fleetlens_core.store import Store, Values

# `details` is parsed once. An object that is extracted as a String is its JSON text, or "" if it is absent.
_DETAILS = f"""JSONExtract(details, 'Tuple(
    {PROMPTS} String, {SESSION_ROUND} String, {FIRST_REQUEST} String, {BLAME} String,
    context Tuple(ending String, threads Array(Tuple(model String, peak_tokens Int64, stated_limit Int64)))
)')"""

_TEXTS = ("batch_id", "trace_id", "agent", "service", "name", "session_id", "first_batch", "last_batch")
_NUMBERS = ("started_at", "ended_at", "last_seen", "output_tokens")
_THREAD = pl.Struct({"model": pl.String, "peak_tokens": pl.Int64, "stated_limit": pl.Int64})
_COLUMNS: dict[str, tuple[str, pl.DataType]] = {
    **{name: (name, pl.String()) for name in _TEXTS},
    **{name: (name, pl.Int64()) for name in _NUMBERS},
    **{name: (name, pl.UInt32()) for name in ("llm_calls", "tool_calls")},
    **{name: (name, pl.Boolean()) for name in ("is_run", "has_root")},
    **{name: (f"dimensions['{name}']", pl.String()) for name in ("tenant", "node")},
    "version": ("version", pl.UInt64()),
    "closed": (CLOSED, pl.Boolean()),
    "succeeded": ("outcome = 'ok' AND NOT failing_score", pl.Boolean()),
    "labelled": (f"hasAny(mapKeys(labels), ['{SPLIT_LABEL}', '{MESSAGE_LABEL}'])", pl.Boolean()),
    "repeated": (f"measures['{SYMPTOM}{Symptom.USER_REPEATED}'] > 0", pl.Boolean()),
    "context_share": ("measures['context_share']", pl.Float64()),
    "context_ending": ("parsed.context.ending", pl.String()),
    "threads": ("parsed.context.threads", pl.List(_THREAD)),
    # The rest are JSON.
    "prompts": (f"parsed.{PROMPTS}", pl.String()),
    "round": (f"parsed.{SESSION_ROUND}", pl.String()),
    "request": (f"parsed.{FIRST_REQUEST}", pl.String()),
    "blame": (f"parsed.{BLAME}", pl.String()),
    "tags": (f"toJSONString(arrayMap(tag -> dimensions[tag], {list(TAGS)}))", pl.String()),
    "owners_json": ("toJSONString(owners)", pl.String()),
    # 'blow' is the stored name of `Blame.blocked_by`.
    "failure_dimensions": (
        """if(position(blame, '"blow"') > 0, toJSONString(dimensions), '')""",
        pl.String(),
    ),
}
_SCHEMA = pl.Schema({name: dtype for name, (_, dtype) in _COLUMNS.items()})
_SELECT = ", ".join(name if sql == name else f"{sql} AS {name}" for name, (sql, _) in _COLUMNS.items())


def in_batches(store: Store, batch_ids: Sequence[str]) -> pl.DataFrame:
    """Return a row for each summary in these batches. A trace may appear in several revisions."""
    return read(store, f"FROM summaries WHERE {IN_BATCHES}", {"ids": list(batch_ids)})


def read(store: Store, clauses: str, values: Values) -> pl.DataFrame:
    """Return the same columns for other summaries. This is for the other modules of this package."""
    rows = store.frame(f"WITH {_DETAILS} AS parsed SELECT {_SELECT} {clauses}", values)
    if rows.is_empty():
        return no_runs()
    # ClickHouse gives a condition's result as a number.
    return rows.with_columns(rows[name].cast(pl.Boolean) for name in _SCHEMA if _SCHEMA[name] == pl.Boolean)


def no_runs() -> pl.DataFrame:
    return pl.DataFrame(schema=_SCHEMA)
