"""The detectors' live verdicts on a run, by which a harness can stop it."""

from pydantic import ConfigDict

from fleetlens_analytics.detectors.context.verdict import Status
from fleetlens_analytics.detectors.context.windows import WindowSource
from fleetlens_api.models.base import Model
from fleetlens_core.model.finding import Confidence
from fleetlens_core.model.loop import Pattern


class _Shown(Model):
    # A detector also stores what it needs for learning, which is not public.
    model_config = ConfigDict(extra="ignore", json_schema_serialization_defaults_required=True)


class LiveLoop(_Shown):
    """The run's latest loop. If it has had none, `looping` is false and the rest is null."""

    looping: bool = False
    """Whether it is going on at the latest step."""
    pattern: Pattern | None = None
    subject: str | None = None
    rounds: int | None = None
    confidence: Confidence | None = None
    finding_id: str | None = None


class LiveThread(_Shown):
    status: Status
    agent: str
    model: str
    calls: int
    tokens: int | None
    """In the latest prompt."""
    peak_tokens: int | None
    limit: int | None
    """Input tokens, after reserved output."""
    window_source: WindowSource | None
    share: float | None
    """Of `limit`, in the latest prompt."""
    next_tokens: int | None
    """Expected in the next prompt."""
    growth_per_call: int | None
    calls_left: int | None
    """Null also when the thread is not growing."""
    compactions: int


class LiveContext(_Shown):
    """How close the run's threads are to their models' limits."""

    status: Status
    """The worst thread's, as things stand now."""
    calls_left: int | None
    """The fewest of any thread."""
    compactions: int
    thread_count: int
    threads: list[LiveThread]
    """The worst and fullest few."""
