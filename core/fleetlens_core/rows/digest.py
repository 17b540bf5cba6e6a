"""What is remembered of a text, so that detectors work without the content."""

import msgspec


class Digest(msgspec.Struct, kw_only=True, omit_defaults=True, gc=False):
    fingerprint: int
    """Equal for texts that differ only in per-call ids, timestamps and formatting."""
    chars: int
    """The length of the text as sent."""
    sketch: bytes = b""
    """For judging how alike two texts are."""
    marks: tuple[str, ...] = ()
    """What the text was seen to say, such as that a job is pending or a check failed."""
