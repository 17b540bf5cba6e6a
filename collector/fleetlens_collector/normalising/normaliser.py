"""Puts the dialects to work on a batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import polars as pl
import pyarrow as pa
from prometheus_client import Counter

from fleetlens_collector.frames import LogEvent, SpanFrames
from fleetlens_collector.normalising import errors, labels, logs, scores, texts
from fleetlens_collector.normalising.content import ContentReader, Reading
from fleetlens_collector.normalising.picking import Origin, Picker, Translated
from fleetlens_collector.normalising.scalars import LONGEST_MESSAGE, LONGEST_NAME, cut, with_scalars
from fleetlens_core.clock import plausible
from fleetlens_core.conventions.convention import Dialect, Fact
from fleetlens_core.conventions.custom import custom_dialect
from fleetlens_core.conventions.flattened import CHOICE_EVENT, DETAIL_EVENTS
from fleetlens_core.conventions.genai import GENAI
from fleetlens_core.conventions.langfuse import LANGFUSE
from fleetlens_core.conventions.openinference import OPENINFERENCE
from fleetlens_core.conventions.openllmetry import OPENLLMETRY
from fleetlens_core.conventions.vercel import VERCEL
from fleetlens_core.model.score import Score
from fleetlens_core.model.step import Content, Step, StepKind
from fleetlens_core.settings import Settings

DIALECTS = (GENAI, VERCEL, OPENINFERENCE, OPENLLMETRY, LANGFUSE)
"""Where a span states a fact in two of them, the earlier wins."""

UNREADABLE = Counter("fleetlens_unreadable_content", "Spans whose content could not be read for digests")

_NUMBERS = {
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
    "max_output_tokens": pa.int64(),
    "max_steps": pa.int64(),
    "compacted": pa.bool_(),
    "malformed": pa.bool_(),
}
_MAPS = {"labels": labels.LABEL_MAP, "resource_labels": labels.LABEL_MAP}
_SCHEMA = pa.schema(
    (name, {**_NUMBERS, **_MAPS}.get(name, pa.large_string()))
    for name in Step.__struct_fields__
    if name != "batch_id"
)
_TEXT_COLUMNS = [name for name in _SCHEMA.names if name not in {*_NUMBERS, *_MAPS, "content"}]
_LONGEST = {"error_message": LONGEST_MESSAGE, "trace_state": 1024}
_FROM_EVENTS = {
    "exception_type": ("exception exception.type",),
    "exception_message": ("exception exception.message",),
    "choice_finish_reason": (f"{CHOICE_EVENT} finish_reason",),
}
_NO_CONTENT = Content()


@dataclass(frozen=True)
class Normalised:
    steps: pa.Table
    """The columns of `steps`, without `batch_id`."""
    scores: list[Score]


class Normaliser:
    def __init__(self, settings: Settings) -> None:
        custom = custom_dialect(settings)
        self._dialects = (custom, *DIALECTS)
        self._labels = labels.label_keys(custom, DIALECTS)
        self._resource_keys = labels.resource_keys(self._labels, self._dialects)
        scored = {name: score.attribute for name, score in settings.scores.items() if score.attribute}
        self._score_columns = {name: f"score {at}" for at, name in enumerate(scored)}
        self._picker = Picker(
            {
                **_fact_origins(self._dialects),
                **{f"label {name}": keys for name, keys in self._labels.items()},
                **{self._score_columns[name]: (key,) for name, key in scored.items()},
            }
        )
        self._event_picker = Picker(_FROM_EVENTS)
        self._reader = ContentReader(settings)

    def spans(self, frames: SpanFrames) -> Normalised:
        """One step for every span, in the same order."""
        if not frames.spans.height:
            return Normalised(_SCHEMA.empty_table(), [])
        spans = self._with_content(errors.classified(with_scalars(self._picked(frames))), frames)
        picked_labels = {name: spans[f"label {name}"] for name in self._labels}
        steps = (
            _plain_columns(spans)
            .to_arrow(compat_level=pl.CompatLevel.oldest())
            .append_column("labels", labels.span_labels(picked_labels, spans.height))
            .append_column(
                "resource_labels",
                labels.resource_labels(frames.resources, self._resource_keys, spans["resource"]),
            )
        )
        found = [*scores.from_span_events(spans, frames), *scores.from_attributes(spans, self._score_columns)]
        return Normalised(steps.select(_SCHEMA.names).cast(_SCHEMA), found)

    def logs(self, events: Sequence[LogEvent]) -> Normalised:
        """One step of kind LOG for each span that the events add content to."""
        by_span: dict[tuple[str, str], list[LogEvent]] = defaultdict(list)
        found: list[Score] = []
        for event in events:
            if event.name == scores.EVALUATION_EVENT:
                found += scores.from_event(event)
            elif event.name in logs.CONTENT_EVENTS and event.trace_id and event.span_id:
                by_span[event.trace_id, event.span_id].append(event)
        rows = []
        for (trace_id, span_id), theirs in by_span.items():
            reading = self._read(logs.logged_texts(theirs))
            times = [e.time if plausible(e.time, e.received_at) else e.received_at for e in theirs]
            if content := _encoded(reading.content):
                step = Step(
                    trace_id=trace_id, span_id=span_id, kind=StepKind.LOG, malformed=reading.malformed
                )
                step.started_at, step.ended_at = min(times), max(times)
                rows.append({**msgspec.structs.asdict(step), "content": content})
        return Normalised(pa.Table.from_pylist(rows, _SCHEMA), found)

    def _picked(self, frames: SpanFrames) -> pl.DataFrame:
        rows = frames.spans.height
        attributes = frames.attributes.select("row", "key", "value")
        if not frames.events.height:
            picked = frames.spans.hstack(self._picker.pick(attributes, rows))
            return picked.with_columns(pl.lit(None, pl.String).alias(name) for name in _FROM_EVENTS)
        # Latest first: of several exceptions, the last is the one that ended the span.
        in_events = (
            frames.event_attributes.select("event", "key", "value")
            .join(frames.events.select("event", "row", "name"), on="event", maintain_order="left")
            .reverse()
        )
        details = in_events.filter(pl.col("name").is_in(DETAIL_EVENTS)).select(attributes.columns)
        named = in_events.with_columns(key=pl.concat_str(pl.col("name").str.head(64), "key", separator=" "))
        picked = frames.spans.hstack(self._picker.pick(pl.concat([attributes, details]), rows))
        return picked.hstack(self._event_picker.pick(named, rows))

    def _with_content(self, spans: pl.DataFrame, frames: SpanFrames) -> pl.DataFrame:
        gathered = texts.gather(spans, frames, self._dialects)
        if not gathered:
            return spans.with_columns(content=pl.lit(""))
        contents = [""] * spans.height
        ids: list[str | None] = [None] * spans.height
        malformed: list[bool | None] = [None] * spans.height
        for row, each in gathered.items():
            content, ids[row], malformed[row] = self._read(each)
            contents[row] = _encoded(content)
        return spans.with_columns(
            content=pl.Series(contents, dtype=pl.String),
            response_id=pl.coalesce(Fact.RESPONSE_ID, pl.Series(ids, dtype=pl.String)),
            malformed=pl.coalesce("malformed", pl.Series(malformed, dtype=pl.Boolean)),
        )

    def _read(self, span_texts: texts.Texts) -> Reading:
        try:
            return self._reader.read(span_texts)
        except Exception:  # whatever one span holds, its counts and its neighbours are kept
            UNREADABLE.inc()
            return Reading(_NO_CONTENT)


def _plain_columns(spans: pl.DataFrame) -> pl.DataFrame:
    plain = spans.select(pl.col(*_NUMBERS, "content"), pl.col(_TEXT_COLUMNS).fill_null(""))
    longest = plain.select(pl.col(_TEXT_COLUMNS).str.len_bytes().max()).row(0, named=True)
    return plain.with_columns(
        cut(pl.col(name), _LONGEST.get(name, LONGEST_NAME)).alias(name)
        for name, size in longest.items()
        if size > LONGEST_NAME
    )


def _encoded(content: Content) -> str:
    return "" if content == _NO_CONTENT else msgspec.json.encode(content).decode()


def _fact_origins(dialects: Sequence[Dialect]) -> dict[str, list[Origin]]:
    origins: dict[str, list[Origin]] = {
        fact.value: [origin for dialect in dialects for origin in dialect.facts.get(fact, ())]
        for fact in Fact
    }
    # A value that one dialect lists beats another's catch-all, and the user's own mapping beats both.
    for catch_all in (False, True):
        for dialect in dialects:
            for key, kinds in dialect.kinds.items():
                table = {v: f"{dialect.name} {kind}" for v, kind in kinds.items() if (v == "*") == catch_all}
                if table:
                    origins[Fact.KIND].append(Translated(key, table))
    return origins
