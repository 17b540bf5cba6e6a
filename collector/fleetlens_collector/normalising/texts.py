"""Gathers each span's content from its attributes, its flattened messages, its events and its log events."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from fleetlens_collector.decoding.columns import SpanFrames
from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_core.conventions.convention import CONTENT_FACTS, Convention, Fact
from fleetlens_core.conventions.events import (
    CHOICE_EVENT,
    DETAIL_EVENTS,
    MESSAGE_EVENTS,
    MESSAGE_FIELDS,
    logged_message,
    logged_reply,
)
from fleetlens_core.conventions.genai import CONVENTION as GENAI
from fleetlens_core.conventions.registry import message_prefixes
from fleetlens_core.model.step import StepKind

_FACTS_IN_LOG_EVENTS = (Fact.INPUT, Fact.OUTPUT, Fact.SYSTEM, Fact.TOOL_DEFINITIONS)
_KINDS_WITH_CONTENT = (StepKind.LLM.value, StepKind.TOOL.value, StepKind.AGENT.value)
_COLUMNS = ["row", *CONTENT_FACTS, "kind", Fact.TOOL, Fact.OUTPUT_TYPE, "dropped_attributes"]
_ROWS_AT_ONCE = 64
_IS_READABLE = pl.col("kind").is_in(_KINDS_WITH_CONTENT)
_HAS_CONTENT = pl.any_horizontal(pl.col(CONTENT_FACTS).is_not_null())


@dataclass(slots=True)
class Texts:
    """One span's content, not yet parsed. The first fields must be in the order of `CONTENT_FACTS`."""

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
    """Input messages and replies that arrived one by one. They take priority over `input` and `output`."""
    tools: list[Any] = field(default_factory=list)
    """Tool definitions that arrived one by one."""


def span_texts(
    spans: pl.DataFrame, frames: SpanFrames, conventions: Sequence[Convention]
) -> Iterator[tuple[int, Texts]]:
    """Yield the row number and the texts of each span that has content. Few are in memory at a time."""
    readable = spans[_COLUMNS].filter(_IS_READABLE)
    sent, received = _event_messages(frames, readable["row"])
    keys = frames.attributes["key"].unique()
    flat_keys = keys.filter(keys.str.contains_any(list(message_prefixes(conventions))))
    flattened = frames.attributes.clear()
    if len(flat_keys):
        is_of_call = (spans["kind"] == StepKind.LLM).gather(frames.attributes["row"])
        flattened = frames.attributes.filter(pl.col("key").is_in(flat_keys.implode()) & is_of_call)
    tools: dict[int, list[Any]] = {}
    for convention in conventions if flattened.height else ():
        sent |= _flat_messages(flattened, convention.input_prefix)
        received |= _flat_messages(flattened, convention.output_prefix)
        tools |= _flat_messages(flattened, convention.tools_prefix)
    with_messages = pl.Series([*sent, *received], dtype=pl.UInt32).implode()
    with_content = readable.filter(_HAS_CONTENT | pl.col("row").is_in(with_messages))
    # Reading one kind after the other keeps the same code in the processor's caches, which is faster.
    with_content = with_content.sort(pl.col("kind") == StepKind.LLM, maintain_order=True)
    for row, *values in with_content.iter_rows(buffer_size=_ROWS_AT_ONCE):
        texts = Texts(*values)
        if sent or received or tools:
            texts.sent, texts.received, texts.tools = (each.pop(row, []) for each in (sent, received, tools))
        yield row, texts


def logged_texts(events: Sequence[LogEvent]) -> Texts:
    """Return the texts in one span's log events. An event that was sent twice counts once."""
    texts = Texts()
    distinct = {(event.time, event.name, event.body): event for event in events}
    for event in sorted(distinct.values(), key=lambda event: event.time):
        if event.name in DETAIL_EVENTS:
            for fact in _FACTS_IN_LOG_EVENTS:
                values = (event.attributes.get(key) for key in GENAI.facts[fact] if isinstance(key, str))
                setattr(texts, fact, next(filter(None, values), getattr(texts, fact)))
        elif event.name == CHOICE_EVENT:
            if (reply := logged_reply(event.body)) is not None:
                texts.received.append(reply)
        elif message := logged_message(event.name, event.body):
            texts.sent.append(message)
    return texts


def _flat_messages(attributes: pl.DataFrame, prefix: str | None) -> dict[int, list[Any]]:
    """Return, by row number, the messages in attributes named `<prefix><index>.<path>`."""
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
    return _group_into_messages(fields, "index")


def _event_messages(frames: SpanFrames, rows: pl.Series) -> tuple[dict[int, list[Any]], dict[int, list[Any]]]:
    """Return, by row number, the input messages and the replies in span events."""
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
    path = pl.col("key").replace(MESSAGE_FIELDS)
    fields = pl.concat([roles, values.with_columns(path=path).select(roles.columns)])
    fields = fields.drop_nulls().sort("row", "event", maintain_order=True)
    is_reply = name == CHOICE_EVENT
    return _group_into_messages(fields.filter(~is_reply), "event"), _group_into_messages(
        fields.filter(is_reply), "event"
    )


def _group_into_messages(fields: pl.DataFrame, index: str) -> dict[int, list[Any]]:
    """Group sorted fields into a `FlatMessage` list for each row. For speed, do not loop over fields."""
    pairs: list[str] = [""] * (2 * fields.height)
    pairs[::2], pairs[1::2] = fields["path"].to_list(), fields["value"].to_list()
    messages: dict[int, list[Any]] = defaultdict(list)
    start = 0
    for row, _, size in fields.group_by("row", index, maintain_order=True).len().iter_rows():
        messages[row].append(tuple(pairs[start : start + 2 * size]))
        start += 2 * size
    return dict(messages)
