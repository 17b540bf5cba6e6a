"""Selects the runs that the variants job must answer, from the new summaries."""

import msgspec
import polars as pl

from fleetlens_core.model.owners import Owners
from fleetlens_core.model.prompt import RunPrompts

_PLAIN = ("trace_id", "agent", "session_id", "tenant", "started_at", "first_batch", "last_batch")
_JSON = ("tags", "owners_json", "prompts")
_decode_prompts = msgspec.json.Decoder(RunPrompts).decode


class PromptRun(msgspec.Struct, gc=False):
    trace_id: str
    agent: str
    session_id: str
    tenant: str
    started_at: int
    first_batch: str
    last_batch: str
    tags: tuple[str, ...]
    owners: Owners
    """Runs with equal owners share this object."""
    prompts: RunPrompts


def to_answer(rows: pl.DataFrame) -> pl.DataFrame:
    """Select the runs that have prompts, and no note about them."""
    prompts = pl.col("prompts")
    is_answered = prompts.str.contains('"answered":true', literal=True)
    is_presumed = prompts.str.contains('"presumed":true', literal=True)
    # Until the root span arrives, the run's agent and session may not be known.
    is_ready = pl.col("is_run") & (pl.col("has_root") | pl.col("closed"))
    wanted = rows.lazy().filter(is_ready, prompts != "", ~is_answered | is_presumed)
    return wanted.select("batch_id", "version", *_PLAIN, *_JSON).collect()


def prompt_runs_in(rows: pl.DataFrame) -> list[PromptRun]:
    """Return the runs in order of start."""
    if rows.is_empty():
        return []
    rows = rows.sort("started_at", "trace_id")
    tags = {each: tuple(msgspec.json.decode(each)) for each in rows["tags"].unique()}
    owners = {each: msgspec.json.decode(each) for each in rows["owners_json"].unique()}
    columns = (
        *(rows[name].to_list() for name in _PLAIN),
        map(tags.get, rows["tags"].to_list()),
        map(owners.get, rows["owners_json"].to_list()),
        map(_decode_prompts, rows["prompts"].to_list()),
    )
    return list(map(PromptRun, *columns))
