"""Settings for the analytics role: the tracker, model prices, the detectors and the cohort scan."""

import re
from datetime import timedelta
from typing import Self

from pydantic import ByteSize, Field, NonNegativeFloat, PositiveInt, field_validator, model_validator

from fleetlens_core.settings.section import Bytes, Duration, Identifier, Section, Share


class AnalyticsSettings(Section):
    replicas: int = Field(default=1, ge=1, le=256)
    """How many analytics processes share the traces."""
    replica: int = Field(default=0, ge=0)
    """The number of this process among the replicas, counted from 0. It decides which traces the process
    handles while all replicas run."""
    takeover_after: Duration = Field(default=timedelta(seconds=10), ge=timedelta(seconds=2))
    """If a replica has not renewed its lease for this long, the others take over its work. It renews five
    times in this period. Raise it if ClickHouse often takes a third as long for an insert, because a
    replica whose renewal is late holds its jobs back. Give every replica the same value."""
    cache_bytes: Bytes = ByteSize(512 * 2**20)
    """Memory for open runs and their steps. A step takes 0.5 to 1 kB, and steps that do not fit are read
    from the database again. Allow 5 kB for each open run, or 10 kB if runs are long. With less, whole runs
    are read again for every new span, which is slow."""
    routine_steps_per_second: int = Field(default=2000, ge=1)
    """While a replica assembles fewer steps a second than this, it keeps the summaries of all open runs
    current. Above this rate, those that show no sign of a problem lag, by two minutes at most. Closed runs
    are not delayed, nor are the findings that a screen notices. The default is about 5% of a core."""
    correct_clocks: bool = True
    """If a sender's clock is over 2 minutes ahead, or 30 minutes or more behind, date its runs by Fleetlens's
    clock, so that they count as live traffic. The error must first stay steady over at least three exports
    and 20 seconds, unless the times are impossible. Smaller errors are not corrected, because a slow queue
    looks like a clock that is behind. Turn this off to replay old traces at their original speed and keep
    their dates."""

    @model_validator(mode="after")
    def _check_replica(self) -> Self:
        if self.replica >= self.replicas:
            raise ValueError(f"replica must be below replicas ({self.replicas}); it counts from 0")
        return self


class ModelSettings(Section):
    """Facts about one model, which take priority over the bundled price list."""

    context_window: PositiveInt | None = None
    """How many tokens one call can hold. The tokens that a call reserves for its output are subtracted
    from this."""
    input_price: NonNegativeFloat | None = None
    """US dollars per million input tokens."""
    output_price: NonNegativeFloat | None = None
    """US dollars per million output tokens."""
    cache_read_price: NonNegativeFloat | None = None
    """US dollars per million input tokens read from the cache. If null, `input_price` is used."""
    cache_write_price: NonNegativeFloat | None = None
    """US dollars per million input tokens written to the cache. If null, `input_price` is used."""
    hour_cache_write_price: NonNegativeFloat | None = None
    """US dollars per million input tokens written to the cache for an hour. If null, a Claude model's is
    twice its input price."""
    tier_factors: dict[str, NonNegativeFloat] = {}
    """What a service tier multiplies the model's standard prices by, such as `{flex: 0.5, priority: 2}`."""


class LoopSettings(Section):
    """When repetition is suspected to be a loop, and when it is confirmed. A suspicion alerts nobody."""

    repeats: int = Field(default=4, ge=3)
    """How many identical calls with identical results raise a suspicion. The default allows one try and two
    retries, which is normal, and confirms the loop at 9 to 12 calls. Raising it delays both in proportion,
    for every pattern of repeated calls, replies or handoffs."""
    longest_cycle: int = Field(default=12, ge=1, le=100)
    """The maximum number of steps in one round of a cycle."""
    revisions: int = Field(default=4, ge=2)
    """About how many revisions in a row without progress raise a suspicion of a reflexion loop. The default
    allows for early drafts, which are often rewritten two or three times, and confirms the loop at 6 to 12
    attempts. Raising it delays both in proportion."""
    poll_budget: int = Field(default=100, ge=1)
    """How many rounds without progress are allowed where healthy runs look the same, as in polling a pending
    job. One more of the same call confirms a loop. The default allows over eight minutes at one poll every
    5 s."""
    runaway_factor: float = Field(default=3, gt=1)
    """A run is reported as a runaway when its calls, tokens or cost reach this multiple of its agent's
    99th percentile."""
    ignore_tools: list[str] = []
    """Tools that are meant to be called repeatedly, such as a heartbeat."""


class ContextSettings(Section):
    """When to warn that a conversation is about to fill the model's context window."""

    warn_calls: int = Field(default=5, ge=1, le=1000)
    """Warn when the forecast is that at most this many more calls will fit in the context window. Prompts
    grow in bursts, so a forecast of five usually leaves three calls in which to act. A higher value warns
    earlier, but also warns about more runs that would have finished in time."""
    warn_share: Share = 0.5
    """Never warn until the next prompt fills this share of the context limit. Runs read a lot when they
    start, so their early growth is a poor forecast."""


class CheckSettings(Section):
    """Settings for the detectors of failures that raise no error."""

    tampering: dict[Identifier, str | None] = {}
    """Rules for `reward_hacking`, as `name: regular expression`. Each is searched for in tool arguments as
    spans arrive. They are added to the built-in rules `forced_exit`, `always_equal`, `patched_runner` and
    `answer_path`. Use a built-in rule's name to replace that rule, or set it to null to turn it off."""
    tool_rates: dict[str, NonNegativeFloat] = {}
    """The cost of an hour of a tool's time in US dollars, by tool name. It is used for
    `environment_cost_usd`. The name `*` sets the rate of all other tools, which are otherwise free."""
    side_effects: dict[str, bool] = {}
    """Whether calling a tool twice does harm, by tool name. It is used for `replay_divergence`. For tools
    that are not listed, Fleetlens guesses from the name: `send_email` has a side effect, and `get_order`
    has none."""

    @field_validator("tampering")
    @classmethod
    def _check_patterns(cls, rules: dict[str, str | None]) -> dict[str, str | None]:
        for name, pattern in rules.items():
            try:
                if pattern is not None and re.search(pattern, ""):
                    raise ValueError(f"{name} matches empty text, so it would flag every tool call")
            except re.error as error:
                raise ValueError(f"{name} is not a regular expression: {error}") from error
        return rules


class CohortSettings(Section):
    """Settings for the cohort scan."""

    false_alarm_interval: Duration = Field(default=timedelta(days=30), ge=timedelta(hours=1))
    """On average, a healthy fleet gets at most one false cohort finding in this time."""
    min_effect: float = Field(default=0.03, gt=0, lt=0.5)
    """The smallest change in a score or a rate that is reported. 0.03 means 3 percentage points."""
    min_increase: float = Field(default=0.25, gt=0, le=10)
    """The smallest rise in tokens, cost or latency that is reported. 0.25 means 25%."""
    release_dimensions: list[str] = []
    """Your own dimensions that name something you roll out. A new value of such a dimension is compared,
    from its first runs, with the value that it replaces. The built-in versions, models and nodes are
    always treated this way, and so is any name that ends in `version`."""
    history_runs: int = Field(default=150_000, ge=5_000, le=5_000_000)
    """How many runs the scan holds in memory, at about 200 bytes each. Above this number it keeps only a
    sample of the older runs."""
