"""Notes: facts about a trace that a job found outside the trace's own spans."""

from typing import Any

import msgspec

from fleetlens_core.model import Row

COPY = "copy"
"""The kind of note that marks a span as a copy of a call in another trace. Its key is the span's id."""
WHOLE_TRACE = "*"
"""The key of a `COPY` note if another trace records all of this trace's work."""
ERASED = "erased"
"""The kind of note that makes analytics forget a trace, and ignore it from then on."""
VARIANT = "variant"
"""The kind of note that gives a run its prompt variant. Its value is a `RunPrompts`."""
REBUILD = "rebuild"
"""The kind of note that only asks for a new summary, because stored data about the trace was damaged."""

OTHER_OWNERS = "other_owners"
"""In a note that becomes a finding's evidence, the key of the owners of another run that the note cites."""


class Note(Row, kw_only=True):
    """A note is published on the spans stream, and makes the tracker summarise its trace again.

    If several notes have the same `kind` and `key`, the note with the highest `batch_id` applies.
    """

    json_fields = ("value",)

    trace_id: str
    kind: str
    key: str = ""
    value: dict[str, Any] = {}
    batch_id: str = ""


class Rebuild(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The value of a `REBUILD` note: what the tracker would have known from the rows that were lost."""

    first_batch: str = ""
    last_batch: str = ""
    """The range of batches that holds the trace's steps. Empty if there is no need to read them again."""
    last_seen: int = 0
    first_closed: int = 0
    lost_findings: list[str] = []
