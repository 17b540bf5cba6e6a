"""When a thread is at risk of filling its window."""

from pydantic import Field

from fleetlens_core.settings.section import Section, Share


class ContextSettings(Section):
    warn_calls: int = Field(default=5, ge=1, le=1000)
    """Warn when at most this many more calls are forecast to fit. Growth comes in bursts, so five
    usually leave three to act in. Higher warns earlier, and of more runs that would have ended in time."""
    warn_share: Share = 0.5
    """Never warn before the next prompt fills this share of the limit. Runs start by reading, so their
    early pace says little."""
