"""Gathers each span's texts from its attributes, flattened messages and events."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from fleetlens_collector.frames import SpanFrames
from fleetlens_core.conventions.convention import Dialect, Fact
from fleetlens_core.conventions.flattened import CHOICE_EVENT, MESSAGE_EVENTS, WHOLE
from fleetlens_core.model.step import StepKind

TEXT_FACTS = (
    Fact.INPUT,
    Fact.OUTPUT,
    Fact.SYSTEM,
    Fact.TOOL_DEFINITIONS,
    Fact.TOOL_REQUESTS,
    Fact.ARGUMENTS,
    Fact.RESULT,
)

_KINDS_WITH_CONTENT = (StepKind.LLM.value, StepKind.TOOL.value, StepKind.AGENT.value)


@dataclass(slots=True)
class Texts:
    """One span's content. The first fields are in the order of `TEXT_FACTS`."""

    input: str | None = None
    output: str | None = None
    system: str | None = None
    tool_definitions: str | None = None
    tool_requests: str | None = None
    arguments: str | None = None
    result: str | None = None
    kind: str = StepKind.LLM
    tool: str | None = None
    output_type: str | None = None
    dropped_attributes: int = 0
    sent: list[Any] = field(default_factory=list)
    received: list[Any] = field(default_factory=list)
    """Messages that came one by one. They are preferred to `input` and `output`."""


def gather(spans: pl.DataFrame, frames: SpanFrames, dialects: Sequence[Dialect]) -> dict[int, Texts]:
    """By row, for the spans that have content."""
    readable = spans.filter(pl.col("kind").is_in(_KINDS_WITH_CONTENT))
    calls = readable.filter(pl.col("kind") == StepKind.LLM)["row"]
    sent, received = _event_messages(frames, readable["row"])
    prefixes = [prefix for d in dialects for prefix in (d.input_prefix, d.output_prefix) if prefix]
    flattened = frames.attributes.filter(
        pl.col("key").str.contains_any(prefixes) & pl.col("row").is_in(calls.implode())
    )
    for dialect in dialects if flattened.height else ():
        sent |= _flat_messages(flattened, dialect.input_prefix)
        received |= _flat_messages(flattened, dialect.output_prefix)
    with_messages = pl.Series([*sent, *received], dtype=pl.UInt32).implode()
    holders = readable.filter(
        pl.any_horizontal(pl.col(TEXT_FACTS).is_not_null()) | pl.col("row").is_in(with_messages)
    ).select("row", *TEXT_FACTS, "kind", Fact.TOOL, Fact.OUTPUT_TYPE, "dropped_attributes")
    texts = {row: Texts(*values) for row, *values in holders.iter_rows()}
    for row, messages in sent.items():
        texts[row].sent = messages
    for row, messages in received.items():
        texts[row].received = messages
    return texts


def _flat_messages(attributes: pl.DataFrame, prefix: str | None) -> dict[int, list[Any]]:
    if prefix is None:
        return {}
    fields = attributes.filter(pl.col("key").str.starts_with(prefix))
    if not fields.height:
        return {}
    split = pl.col("key").str.strip_prefix(prefix).str.splitn(".", 2)
    fields = (
        fields.select(
            "row", "value", index=split.struct[0].cast(pl.UInt32, strict=False), path=split.struct[1]
        )
        .drop_nulls()
        .sort("row", "index", maintain_order=True)
    )
    return _grouped(fields, "index")


def _event_messages(frames: SpanFrames, rows: pl.Series) -> tuple[dict[int, list[Any]], dict[int, list[Any]]]:
    if not frames.events.height:
        return {}, {}
    name = pl.col("name")
    events = frames.events.select("event", "row", "name").filter(
        name.is_in([*MESSAGE_EVENTS, CHOICE_EVENT]) & pl.col("row").is_in(rows.implode())
    )
    if not events.height:
        return {}, {}
    role = name.replace_strict(MESSAGE_EVENTS, default="assistant")
    roles = events.with_columns(path=pl.lit("role"), value=role)
    values = events.join(frames.event_attributes.select("event", "key", "value"), on="event")
    path = pl.col("key").replace({"message": "content", "gen_ai.event.content": WHOLE})
    fields = pl.concat([roles, values.with_columns(path=path).select(roles.columns)])
    fields = fields.drop_nulls().sort("row", "event", maintain_order=True)
    is_reply = name == CHOICE_EVENT
    return _grouped(fields.filter(~is_reply), "event"), _grouped(fields.filter(is_reply), "event")


def _grouped(fields: pl.DataFrame, index: str) -> dict[int, list[Any]]:
    """Sorted fields as each row's `Flat` messages, with Python's work per message and not per field."""
    pairs: list[str] = [""] * (2 * fields.height)
    pairs[::2], pairs[1::2] = fields["path"].to_list(), fields["value"].to_list()
    messages: dict[int, list[Any]] = defaultdict(list)
    start = 0
    for row, _, size in fields.group_by("row", index, maintain_order=True).len().iter_rows():
        messages[row].append(tuple(pairs[start : start + 2 * size]))
        start += 2 * size
    return dict(messages)
