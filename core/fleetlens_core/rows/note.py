"""Facts about a trace that come from outside it."""

from typing import Any

from fleetlens_core.rows import Row

ERASED = "erased"
"""The kind of note that makes analytics forget a trace, and ignore it from then on."""


class Note(Row, kw_only=True):
    """Published on the spans stream, a note makes its trace's replica summarise the trace again.

    Of the notes with one `kind` and `key`, the one with the highest `batch_id` holds.
    """

    json_fields = ("value",)

    trace_id: str
    kind: str
    key: str = ""
    value: dict[str, Any] = {}
    batch_id: str = ""
