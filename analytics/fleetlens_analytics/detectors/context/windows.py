"""Finds a model's context window, from the settings, the span, providers' errors or a catalogue."""

import re
from dataclasses import dataclass
from enum import StrEnum
from functools import lru_cache

from genai_prices.data_snapshot import get_snapshot

from fleetlens_analytics.baselines.model_limits import LIMITS, StatedLimit
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.step import Step
from fleetlens_core.settings import Settings

# This many runs must report a limit to overrule the catalogue. One error may come from a proxy or a fallback.
_RUNS_TO_OVERRULE = 3
SMALLEST_WINDOW = 1024
"""No chat model has a smaller window, so a smaller number in an error message is about something else."""
# From gpt-5 on, OpenAI reserves this many tokens of the window for output, whatever the request asks for.
_OPENAI_OUTPUT_SHARE = 128_000
_GPT_5_OR_LATER = re.compile(r"\bgpt-(?!35)([5-9]|\d\d)")  # Azure calls gpt-3.5 "gpt-35"
# Google publishes input limits. The catalogue lacks them for these families.
_GEMINI_WITHOUT_ENTRY = re.compile(r"gemini-(2\.5|3|3\.1)-(pro|flash)(-preview.*)?$")
_GEMINI_INPUT = 1_048_576
_BEDROCK_ID = re.compile(r"(^|\.)(anthropic|amazon|meta|mistral|deepseek|qwen|openai)\.")
_NUMBER = r"\b(\d{1,3}(?:,\d{3}){1,2}|\d{4,9})\b(?!,\d{3})"
_ANY_NUMBER = re.compile(r"(?<!\d)(?:\d{1,3}(?:[,. ]\d{3}){1,2}|\d{4,9})(?!\d)")
_NAMES_LIMIT = r"maximum|max(?![ _](?:new_|output_|completion_)?tokens)|limit|context|ctx|at most|up to"
_FILLER = r"is|of|only|the|number|tokens?|allowed|input|prompt|model|seq|sequence|len|length|size|window"
# The limit follows a word for it, or is the small side of a comparison, or comes just before "maximum".
_LIMIT_IN_ERROR = re.compile(
    rf"(?:{_NAMES_LIMIT})(?:[\W_]{{1,4}}(?:{_FILLER})){{0,6}}\W{{1,4}}{_NUMBER}(?!(?: tokens)?\)? ?[+>])"
    rf"|(?:>=?|<=) ?{_NUMBER}|{_NUMBER} (?:tokens? )?(?:maximum|limit)\b(?! ?[:=])",
    re.IGNORECASE,
)


class WindowSource(StrEnum):
    CONFIGURED = "configured"
    STATED = "stated"
    LEARNED = "learned"
    CATALOGUE = "catalogue"


@dataclass(frozen=True)
class Window:
    tokens: int
    source: WindowSource
    holds_output: bool = True
    """True if the reply also counts towards `tokens`."""
    doubtful: bool = False
    """True if the size was learned from only a few errors."""

    def input_limit(self, call: Step) -> int:
        """Return the largest prompt that fits, after subtracting the tokens that the call reserves for
        output."""
        reserved = (call.max_output_tokens or 0) if self.holds_output else 0
        # If the prompt and the reserve together exceed the window, this provider does not enforce the
        # reserve.
        enforced = reserved < self.tokens and (call.input_tokens or 0) + reserved <= self.tokens
        return self.tokens - reserved if enforced else self.tokens


def model_of(call: Step) -> str:
    return call.model or call.response_model


def window_for(call: Step, largest_accepted: int, settings: Settings, learned: Learned) -> Window | None:
    """Return the window of the call's model, or None if it is unknown.

    `largest_accepted` is the largest prompt that the model has accepted. A catalogue or learned window that
    is smaller must be wrong, and is ignored.
    """
    names = [name for name in (call.model, call.response_model) if name]
    if configured := _configured_window(names, settings):
        return Window(configured, WindowSource.CONFIGURED)
    if call.window_tokens and call.window_tokens >= max(largest_accepted, SMALLEST_WINDOW):
        return Window(call.window_tokens, WindowSource.STATED)
    catalogued = next(filter(None, (_catalogue_window(name, call.provider) for name in names)), None)
    if catalogued and catalogued.tokens < largest_accepted:
        catalogued = None
    stated = learned.get(LIMITS, model_of(call), StatedLimit)
    limit, runs = stated.agreed() if stated else (0, 0)
    if runs >= (_RUNS_TO_OVERRULE if catalogued else 1) and limit >= largest_accepted:
        holds_output = catalogued.holds_output if catalogued else True
        return Window(limit, WindowSource.LEARNED, holds_output, doubtful=runs < _RUNS_TO_OVERRULE)
    return catalogued


def stated_limit(message: str) -> int | None:
    """Return the limit given in a provider's context-length error message, if there is one."""
    match = _LIMIT_IN_ERROR.search(message)
    limit = int(match[match.lastindex or 0].replace(",", "")) if match else 0
    return limit if limit >= SMALLEST_WINDOW else None


def states_excess(message: str, window: Window) -> bool:
    """Return True if an error, in any language, gives the size of the window and a somewhat larger number."""
    numbers = [int(re.sub(r"\D", "", each)) for each in _ANY_NUMBER.findall(message)]
    return window.tokens in numbers and any(window.tokens < each < 10 * window.tokens for each in numbers)


def _configured_window(names: list[str], settings: Settings) -> int | None:
    if not settings.models:
        return None
    plain = [each for name in names for each in _plain_names(name)]
    for name in (*names, *plain):
        if (model := settings.models.get(name)) and model.context_window:
            return model.context_window
    return None


@lru_cache(maxsize=4096)
def _plain_names(name: str) -> tuple[str, str]:
    """Return the name without a router's prefix, and the same without its release date."""
    bare = name.rpartition("/")[2]
    return bare, re.sub(r"[-@](\d{4}-\d\d-\d\d|\d{8})$", "", bare)


@lru_cache(maxsize=4096)
def _catalogue_window(name: str, provider: str) -> Window | None:
    name = name.lower()
    prefix, _, bare = name.rpartition("/")
    if bare.startswith("ft:"):
        bare = bare.split(":")[1]
    # A span often names the client library as its provider, so try the model's name alone first.
    attempts = [(bare, None), (bare, prefix.partition("/")[0]), (name, provider), (bare, provider)]
    if _BEDROCK_ID.search(bare):
        attempts.insert(0, (bare, "aws"))
    tokens = next(filter(None, (_look_up(*attempt) for attempt in attempts)), None)
    if bare.startswith("gemini"):
        tokens = tokens or (_GEMINI_INPUT if _GEMINI_WITHOUT_ENTRY.match(bare) else None)
        return Window(tokens, WindowSource.CATALOGUE, holds_output=False) if tokens else None
    # The chat variants have small windows and short replies, and no such reserve.
    if tokens and tokens > 2 * _OPENAI_OUTPUT_SHARE and _GPT_5_OR_LATER.search(bare):
        return Window(tokens - _OPENAI_OUTPUT_SHARE, WindowSource.CATALOGUE, holds_output=False)
    return Window(tokens, WindowSource.CATALOGUE) if tokens else None


def _look_up(name: str, provider: str | None) -> int | None:
    try:
        return get_snapshot().find_provider_model(name, None, provider or None, None)[1].context_window
    except LookupError:
        return None
