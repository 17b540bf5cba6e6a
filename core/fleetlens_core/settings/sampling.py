"""When a trace counts as finished, and which traces are kept."""

from datetime import timedelta

from fleetlens_core.settings.section import Duration, Section, Share


class SamplingSettings(Section):
    baseline_rate: Share = 0.05
    """The share of unremarkable traces that is kept."""
    settle: Duration = timedelta(seconds=30)
    """Quiet time after which a whole trace is complete. Several of the SDKs' 5 s export intervals."""
    idle_timeout: Duration = timedelta(minutes=30)
    """Quiet time after which a trace without its root, or with orphans, is incomplete."""
    hot_window: Duration = timedelta(hours=6)
    """How long every span is held, and so how long a drop can be undone."""
    entry_points: list[str] = []
    """Services whose callers export no spans, so that a remote parent is not a missing one."""
