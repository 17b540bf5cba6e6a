"""How many input tokens a model takes."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

import msgspec
from genai_prices.data_snapshot import get_snapshot

from fleetlens_core.model.step import Step
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings

LIMITS = "context_limits"
"""The topic under which each model's `StatedLimit` is learned."""

# It takes this many runs to overrule the catalogue: one error may come from a proxy or a fallback model.
_RUNS_TO_OVERRULE = 3
# No chat model has less, so a smaller number in an error is about something else.
_SMALLEST_WINDOW = 1024
# OpenAI sets this much of the window aside for output from gpt-5 on, whatever the request asks for.
_OPENAI_OUTPUT_SHARE = 128_000
_SPLIT_WINDOWS = frozenset({400_000, 1_050_000})
# Google publishes input limits. The catalogue lacks them for these families.
_GEMINI_WITHOUT_ENTRY = re.compile(r"gemini-(2\.5|3|3\.1)-(pro|flash)(-preview.*)?$")
_GEMINI_INPUT = 1_048_576
_BEDROCK_ID = re.compile(r"(^|\.)(anthropic|amazon|meta|mistral|deepseek|qwen|openai)\.")
_NUMBER = r"(\d{1,3}(?:,\d{3}){1,2}|\d{4,9})\b"
_STATED = re.compile(
    "|".join(
        (
            rf"maximum (?:context|prompt|model) length (?:is|of) (?:only )?{_NUMBER}",
            rf"tokens > {_NUMBER} maximum",
            rf"context limit: \d+ \+ \d+ > {_NUMBER}",
            rf"maximum number of tokens allowed \(?{_NUMBER}",
            rf"configured limit of {_NUMBER} tokens",
            rf"model with {_NUMBER} maximum context length",
            rf"max_new_tokens` must be <= {_NUMBER}",
            rf"context (?:size|length|window) \({_NUMBER} tokens",
        )
    ),
    re.IGNORECASE,
)


class WindowSource(StrEnum):
    CONFIGURED = "configured"
    LEARNED = "learned"
    CATALOGUE = "catalogue"


class StatedLimit(msgspec.Struct, kw_only=True):
    """What providers' errors have lately said about a model."""

    reports: dict[int, int] = {}
    """The limit stated to each run, by a checksum of its trace id, oldest first."""
    accepted: int = 0
    """The largest prompt that is known to have been served. A limit below it is not believed."""

    def agreed(self) -> tuple[int, int]:
        """The credible limit that most runs were told, and their number. The larger wins a tie."""
        credible = [limit for limit in self.reports.values() if limit >= self.accepted]
        runs, limit = max(((credible.count(limit), limit) for limit in credible), default=(0, 0))
        return limit, runs


@dataclass(frozen=True)
class Window:
    tokens: int
    source: WindowSource
    holds_output: bool = True
    """Whether the reply comes out of `tokens` too."""
    doubtful: bool = False
    """Too few errors have stated it."""

    def input_limit(self, call: Step) -> int:
        reserved = (call.max_output_tokens or 0) if self.holds_output else 0
        # A prompt that was served in spite of the reserve shows that this provider does not enforce it.
        enforced = reserved < self.tokens and (call.input_tokens or 0) + reserved <= self.tokens
        return self.tokens - reserved if enforced else self.tokens


def model_of(call: Step) -> str:
    return call.model or call.response_model


def window_for(call: Step, served: int, settings: Settings, learned: Learned) -> Window | None:
    """The window of a call's model. `served`, the largest prompt it took, disproves any smaller one."""
    names = [name for name in (call.model, call.response_model) if name]
    if configured := _configured(names, settings):
        return Window(configured, WindowSource.CONFIGURED)
    listed = next(filter(None, (_listed(name, call.provider) for name in names)), None)
    if listed and listed.tokens < served:
        listed = None
    stated = learned.get(LIMITS, model_of(call), StatedLimit)
    limit, runs = stated.agreed() if stated else (0, 0)
    if runs >= (_RUNS_TO_OVERRULE if listed else 1) and limit >= served:
        holds_output = listed.holds_output if listed else True
        return Window(limit, WindowSource.LEARNED, holds_output, doubtful=runs < _RUNS_TO_OVERRULE)
    return listed


def stated_limit(message: str) -> int | None:
    """The limit that a provider's context-length error names."""
    match = _STATED.search(message)
    limit = int(match[match.lastindex or 0].replace(",", "")) if match else 0
    return limit if limit >= _SMALLEST_WINDOW else None


def _configured(names: list[str], settings: Settings) -> int | None:
    if not settings.models:
        return None
    plain = [each for name in names for each in _plain_names(name)]
    for name in (*names, *plain):
        if (model := settings.models.get(name)) and model.context_window:
            return model.context_window
    return None


@lru_cache(maxsize=4096)
def _plain_names(name: str) -> tuple[str, str]:
    """Without a router's prefix, and without the release date too."""
    bare = name.rpartition("/")[2]
    return bare, re.sub(r"[-@](\d{4}-\d\d-\d\d|\d{8})$", "", bare)


@lru_cache(maxsize=4096)
def _listed(name: str, provider: str) -> Window | None:
    name = name.lower()
    prefix, _, bare = name.rpartition("/")
    if bare.startswith("ft:"):
        bare = bare.split(":")[1]
    # The provider that a span names is often the client library, so the model's name comes first.
    attempts = [(bare, None), (bare, prefix.partition("/")[0]), (name, provider), (bare, provider)]
    if _BEDROCK_ID.search(bare):
        attempts.insert(0, (bare, "aws"))
    tokens = next(filter(None, (_catalogued(*attempt) for attempt in attempts)), None)
    if bare.startswith("gemini"):
        tokens = tokens or (_GEMINI_INPUT if _GEMINI_WITHOUT_ENTRY.match(bare) else None)
        return Window(tokens, WindowSource.CATALOGUE, holds_output=False) if tokens else None
    if tokens in _SPLIT_WINDOWS and "gpt-5" in bare:
        return Window(tokens - _OPENAI_OUTPUT_SHARE, WindowSource.CATALOGUE, holds_output=False)
    return Window(tokens, WindowSource.CATALOGUE) if tokens else None


def _catalogued(name: str, provider: str | None) -> int | None:
    try:
        return get_snapshot().find_provider_model(name, None, provider or None, None)[1].context_window
    except LookupError:
        return None
