"""The marks on spans that the collector makes from log events, and how they are read back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from fleetlens_core.conventions.convention import Convention, Fact
from fleetlens_core.model.span import CONTENT_SPAN, StoredSpan
from fleetlens_core.model.step import LoggedAs, StepKind

LOGGED_AS = "fleetlens.logged_as"
TRACE_SOURCE = "fleetlens.trace_source"

CONVENTION = Convention(
    name="logged",
    kinds={
        LOGGED_AS: {
            LoggedAs.PROMPT: StepKind.AGENT,
            LoggedAs.CALL: StepKind.LLM,
            LoggedAs.REPLY: StepKind.LLM,  # assembly merges it into its call
            LoggedAs.TOOL: StepKind.TOOL,
        }
    },
    facts={Fact.LOGGED_AS: (LOGGED_AS,), Fact.TRACE_SOURCE: (TRACE_SOURCE,)},
)

_EVENT_FIELDS = ("event_times", "event_names", "event_keys", "event_types", "event_values", "event_dropped")
_ATTRIBUTE_FIELDS = ("span_keys", "span_types", "span_values")


def with_logged_content(spans: Sequence[StoredSpan], merges_into: Mapping[str, str] = {}) -> list[StoredSpan]:
    """Fold the spans that were made from log events into the spans that they describe, where those are given.

    A content span describes its parent. `merges_into` gives, by span id, the span for a coding agent's event.
    """
    targets = {each.span_id: each.parent_span_id for each in spans if each.name == CONTENT_SPAN}
    targets |= merges_into
    present = {(span.trace_id, span.span_id) for span in spans if span.span_id not in targets}
    parts: dict[tuple[str, str], list[StoredSpan]] = defaultdict(list)
    whole: list[StoredSpan] = []
    for span in spans:
        target = span.trace_id, targets.get(span.span_id, "")
        (parts[target] if target in present else whole).append(span)
    return [_joined(span, parts.get((span.trace_id, span.span_id), [])) for span in whole]


def _joined(span: StoredSpan, parts: Sequence[StoredSpan]) -> StoredSpan:
    if not parts:
        return span
    # An exporter may send the same events again, grouped differently.
    events = dict.fromkeys(
        event
        for each in (span, *sorted(parts, key=lambda part: part.start_time))
        for event in zip(*(getattr(each, name) for name in _EVENT_FIELDS), strict=True)
    )
    fields = {name: tuple(event[at] for event in events) for at, name in enumerate(_EVENT_FIELDS)}
    for name in _ATTRIBUTE_FIELDS:  # of two values for one key, the later wins
        fields[name] = tuple(value for each in (*parts, span) for value in getattr(each, name))
    worst = max((span, *parts), key=lambda each: each.status_code)
    return replace(span, **fields, status_code=worst.status_code, status_message=worst.status_message)
