"""Runs the stages of normalising on a decoded batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import msgspec
import polars as pl
import pyarrow as pa
from prometheus_client import Counter

from fleetlens_collector.decoding.columns import SpanFrames
from fleetlens_collector.decoding.logs import LogEvent
from fleetlens_collector.normalising import scores
from fleetlens_collector.normalising.attributes import (
    LABEL_MAP,
    AttributePicker,
    kind_sources,
    resource_label_keys,
    resource_labels,
    span_labels,
)
from fleetlens_collector.normalising.coding_agents import find_coding_agents, with_own_names
from fleetlens_collector.normalising.content import ContentReader, DigestedContent
from fleetlens_collector.normalising.errors import with_errors
from fleetlens_collector.normalising.prompts import Prompts
from fleetlens_collector.normalising.step_columns import (
    MAX_MESSAGE_CHARS,
    MAX_NAME_CHARS,
    truncate,
    with_step_columns,
)
from fleetlens_collector.normalising.texts import Texts, logged_texts, span_texts
from fleetlens_collector.normalising.token_counts import with_nested_usage
from fleetlens_core.clock import plausible
from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.events import (
    CHOICE_EVENT,
    CHOICE_FINISH_REASON,
    CONTENT_EVENTS,
    DETAIL_EVENTS,
    EVALUATION_EVENT,
    EXCEPTION_EVENT,
    EXCEPTION_MESSAGE,
    EXCEPTION_TYPE,
)
from fleetlens_core.conventions.metadata import named_by_user
from fleetlens_core.conventions.registry import active_conventions, fact_attributes, label_attributes
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import NO_CONTENT, Content, Step, StepKind
from fleetlens_core.settings import Settings

UNREADABLE = Counter("fleetlens_unreadable_content", "Spans whose content could not be read for digests")

_NUMBER_COLUMNS = {
    "parent_remote": pa.bool_(),
    "started_at": pa.int64(),
    "ended_at": pa.int64(),
    "sent_start": pa.int64(),
    "sent_end": pa.int64(),
    "received_at": pa.int64(),
    "http_status": pa.uint16(),
    "dropped_attributes": pa.uint32(),
    "input_tokens": pa.int64(),
    "output_tokens": pa.int64(),
    "cache_read_tokens": pa.int64(),
    "cache_write_tokens": pa.int64(),
    "hour_cache_write_tokens": pa.int64(),
    "unexplained_tokens": pa.int64(),
    "in_graph": pa.bool_(),
    "stated_cost": pa.float64(),
    "max_output_tokens": pa.int64(),
    "window_tokens": pa.int64(),
    "max_steps": pa.int64(),
    "compacted": pa.bool_(),
    "malformed": pa.bool_(),
}
_MAP_COLUMNS = {"labels": LABEL_MAP, "resource_labels": LABEL_MAP}
_SCHEMA = pa.schema(
    (name, {**_NUMBER_COLUMNS, **_MAP_COLUMNS}.get(name, pa.large_string()))
    for name in Step.__struct_fields__
    if name != "batch_id"
)
_TEXT_COLUMNS = [name for name in _SCHEMA.names if name not in {*_NUMBER_COLUMNS, *_MAP_COLUMNS, "content"}]
_SCALARS = [pl.col(*_NUMBER_COLUMNS, "content"), pl.col(_TEXT_COLUMNS).fill_null("")]
_LONGEST = pl.col(_TEXT_COLUMNS).str.len_bytes().max()
_MAX_CHARS = {"error_message": MAX_MESSAGE_CHARS, "trace_state": 1024}
# Columns that are picked from span events. Each source is "<event name> <attribute name>".
_FROM_EVENTS = {
    "exception_type": (f"{EXCEPTION_EVENT} {EXCEPTION_TYPE}",),
    "exception_message": (f"{EXCEPTION_EVENT} {EXCEPTION_MESSAGE}",),
    "choice_finish_reason": (f"{CHOICE_EVENT} {CHOICE_FINISH_REASON}",),
}
_PICKED_EVENTS = [EXCEPTION_EVENT, CHOICE_EVENT, *DETAIL_EVENTS]


@dataclass(frozen=True)
class Normalised:
    steps: pa.Table
    """One column for each field of `Step` except `batch_id`."""
    scores: list[Score]
    prompts: pa.Table
    """The distinct prompts that the steps name in `Content.instructions`."""


class Normaliser:
    """Turns decoded spans and log events into steps and scores. It caches digests between batches."""

    def __init__(self, settings: Settings) -> None:
        self._conventions = tuple(map(with_own_names, active_conventions(settings)))
        self._labels = label_attributes(settings)
        self._resource_keys = resource_label_keys(self._labels, self._conventions)
        scored = {name: score.attribute for name, score in settings.scores.items() if score.attribute}
        self._score_columns = {name: f"score {at}" for at, name in enumerate(scored)}
        self._picker = AttributePicker(
            {
                "declared_kind": kind_sources(self._conventions),
                **{fact.value: fact_attributes(self._conventions, fact) for fact in Fact},
                **{f"label {name}": keys for name, keys in self._labels.items()},
                **{
                    self._score_columns[name]: named_by_user(key, self._conventions)
                    for name, key in scored.items()
                },
            }
        )
        self._usage_keys = [key for each in self._conventions for key in each.usage_attributes]
        self._event_picker = AttributePicker(_FROM_EVENTS)
        self._reader = ContentReader(settings)
        self._keeps_prompts = settings.prompt_variants.enabled

    def spans(self, frames: SpanFrames) -> Normalised:
        """Return one step for each span, in the same order, and the scores that the spans carry."""
        prompts = Prompts()
        if not frames.spans.height:
            return Normalised(_SCHEMA.empty_table(), [], prompts.table())
        frames = find_coding_agents(frames)
        spans = with_nested_usage(self._pick_columns(frames), frames.attributes, self._usage_keys)
        spans = self._with_content(with_errors(with_step_columns(spans)), frames, prompts)
        picked_labels = {name: spans[f"label {name}"] for name in self._labels}
        steps = (
            _scalar_columns(spans)
            .to_arrow(compat_level=pl.CompatLevel.oldest())
            .append_column("labels", span_labels(picked_labels, spans.height))
            .append_column(
                "resource_labels",
                resource_labels(frames.resources, self._resource_keys, spans["resource"]),
            )
        )
        found = [*scores.from_span_events(spans, frames), *scores.from_attributes(spans, self._score_columns)]
        return Normalised(steps.select(_SCHEMA.names).cast(_SCHEMA), found, prompts.table())

    def logs(self, events: Sequence[LogEvent]) -> Normalised:
        """Return the scores, and one step of kind LOG for each span that the events add content to."""
        by_span: dict[tuple[str, str], list[LogEvent]] = defaultdict(list)
        found: list[Score] = []
        for event in events:
            if event.name == EVALUATION_EVENT:
                found += scores.from_event(event)
            elif event.name in CONTENT_EVENTS and event.trace_id and event.span_id:
                by_span[event.trace_id, event.span_id].append(event)
        rows, prompts = [], Prompts()
        for (trace_id, span_id), span_events in by_span.items():
            digested = self._digest(logged_texts(span_events), trace_id, prompts)
            times = [e.time if plausible(e.time, e.received_at) else e.received_at for e in span_events]
            if content := _encoded(digested.content):
                step = Step(
                    trace_id=trace_id, span_id=span_id, kind=StepKind.LOG, malformed=digested.malformed
                )
                step.started_at, step.ended_at = min(times), max(times)
                rows.append({**msgspec.structs.asdict(step), "content": content})
        return Normalised(pa.Table.from_pylist(rows, _SCHEMA), found, prompts.table())

    def _pick_columns(self, frames: SpanFrames) -> pl.DataFrame:
        """Add a text column to the spans for each fact, label, score attribute and event field."""
        attributes = frames.attributes.select("row", "key", "value")
        if not frames.events["name"].is_in(_PICKED_EVENTS).any():
            picked = self._picker.with_columns(frames.spans, attributes)
            return picked.with_columns(pl.lit(None, pl.String).alias(name) for name in _FROM_EVENTS)
        # Reverse the events so that the last one wins. Of several exceptions, the last one ended the span.
        in_events = (
            frames.event_attributes.select("event", "key", "value")
            .join(frames.events.select("event", "row", "name"), on="event", maintain_order="left")
            .reverse()
        )
        details = in_events.filter(pl.col("name").is_in(DETAIL_EVENTS)).select(attributes.columns)
        named = in_events.with_columns(key=pl.concat_str(pl.col("name").str.head(64), "key", separator=" "))
        picked = self._picker.with_columns(frames.spans, pl.concat([attributes, details]))
        return self._event_picker.with_columns(picked, named)

    def _with_content(self, spans: pl.DataFrame, frames: SpanFrames, prompts: Prompts) -> pl.DataFrame:
        gathered = span_texts(spans, frames, self._conventions)
        if (first := next(gathered, None)) is None:
            return spans.with_columns(content=pl.lit(""))
        contents = [""] * spans.height
        ids: list[str | None] = [None] * spans.height
        malformed: list[bool | None] = [None] * spans.height
        trace_ids = spans["trace_id"].to_list()
        for row, each in chain([first], gathered):
            content, ids[row], malformed[row], _ = self._digest(each, trace_ids[row], prompts)
            contents[row] = _encoded(content)
        return spans.with_columns(
            content=pl.Series(contents, dtype=pl.String),
            response_id=pl.coalesce(Fact.RESPONSE_ID, pl.Series(ids, dtype=pl.String)),
            malformed=pl.coalesce("malformed", pl.Series(malformed, dtype=pl.Boolean)),
        )

    def _digest(self, texts: Texts, trace_id: str, prompts: Prompts) -> DigestedContent:
        digested = DigestedContent(NO_CONTENT)
        try:
            digested = self._reader.read(texts, trace_id)
            if self._keeps_prompts and texts.kind == StepKind.LLM:
                prompts.add(trace_id, texts, digested)
        except Exception:  # bad content must not cost this span its counts, or fail the rest of the batch
            UNREADABLE.inc()
        return digested


def _scalar_columns(spans: pl.DataFrame) -> pl.DataFrame:
    """Select every column of a step except the label maps, and truncate long texts."""
    plain = spans.select(_SCALARS)
    longest = plain.select(_LONGEST).row(0, named=True)
    return plain.with_columns(
        truncate(pl.col(name), _MAX_CHARS.get(name, MAX_NAME_CHARS)).alias(name)
        for name, size in longest.items()
        if size > MAX_NAME_CHARS
    )


def _encoded(content: Content) -> str:
    return "" if content == NO_CONTENT else msgspec.json.encode(content).decode()
