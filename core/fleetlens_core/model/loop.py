"""The patterns of loops, and a run's current loop status."""

from enum import StrEnum

import msgspec

from fleetlens_core.model.finding import Confidence

LOOPED = "looped"
"""The key in `Run.measures` of a run with a `loop` finding: 1, or 0 if it is only suspected or only large."""
HEALTHY_REPEATS = "healthy_repeats"
"""The key in `Run.details` for the most rounds that each tool repeated in a run that ended well."""
LOOPING_SPANS = "looping_spans"
"""The key in `Run.details` for the spans that drive confirmed loops, each with whether it still loops."""
SESSION_ROUND = "session_round"
"""The key in `Run.details` of a `SessionRound`."""


class Pattern(StrEnum):
    REPEAT = "repeat"
    CYCLE = "cycle"
    SAME_ERROR = "same_error"
    SAME_RESULT = "same_result"
    """Different calls to one tool, with a result that differs only where it quotes them."""
    NO_BACK_OFF = "no_back_off"
    POLLING = "polling"
    HANDOFF = "handoff"
    REFLEXION = "reflexion"
    REPEATED_TEXT = "repeated_text"
    """One reply that repeats itself up to the token limit."""
    SESSION = "session"
    """Each round is a separate trace of one session."""
    STRUCTURE = "structure"
    """The same tools in the same order, until the step limit or for far longer than usual."""
    RUNAWAY = "runaway"
    """Far more calls, tokens or cost than the agent's runs usually have."""


class SessionRound(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one run of a session did, as hashes that can be compared with the session's other runs."""

    did: int = 0
    """A hash of its tool calls and their results, or 0 if it had none."""
    asked: int | None = None
    said: int | None = None
    """The fingerprints of its first prompt and its last reply."""
    words: bytes = b""
    """A sketch of the words of its results and its last reply."""
    failed: bool = False
    waiting: bool = False
    outage: bool = False
    """Each of these three is True if any of its tool results says so."""


class LoopStatus(msgspec.Struct, kw_only=True):
    """A run's latest loop. It is stored in `details["loop"]`, which is absent until the run has looped."""

    looping: bool = False
    """True while the loop continues. False after the run has moved on."""
    pattern: Pattern | None = None
    subject: str | None = None
    rounds: int | None = None
    confidence: Confidence | None = None
    finding_id: str | None = None
