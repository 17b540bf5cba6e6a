"""Reads a provider's own usage object, where a span holds one as JSON or as a Python `repr`.

Many instrumentations copy only the input and output counts to attributes. The cached tokens, the service tier
and the cost are then left inside the recorded response.
"""

import ast
from collections.abc import Iterator
from typing import Any

from fleetlens_core.conventions.convention import Fact
from fleetlens_core.conventions.messages import parse_json

Usage = dict[Fact, str]

MENTIONS_USAGE = r"[uU]sage"
"""A response without this has no usage object, and need not be parsed."""

# Names are compared in lower case and without underscores, so that one entry covers every SDK's style.
_SPELLINGS = {
    Fact.INPUT_TOKENS: "inputtokens prompttokens prompttokencount",
    Fact.OUTPUT_TOKENS: "outputtokens completiontokens candidatestokencount",
    Fact.TOTAL_TOKENS: "totaltokens totaltokencount",
    Fact.REASONING_TOKENS: "reasoning reasoningtokens thoughtstokencount",
    Fact.HOSTED_TOOL_TOKENS: "tooluseprompttokencount",
    Fact.CACHE_READ_TOKENS: "cachedtokens cacheread cachereadtokens cachereadinputtokens cachedinputtokens"
    " cachedprompttokens cachedcontenttokencount promptcachehittokens flexcacheread prioritycacheread",
    Fact.CACHE_WRITE_TOKENS: "cachecreation cachecreationtokens cachecreationinputtokens cachewritetokens"
    " cachewriteinputtokens",
    Fact.HOUR_CACHE_WRITE_TOKENS: "ephemeral1hinputtokens inputephemeral1hinputtokens",
    Fact.SERVICE_TIER: "servicetier",
    Fact.STATED_COST: "cost totalcost responsecost",
}
_FACTS = {name: fact for fact, names in _SPELLINGS.items() for name in names.split()}
USAGE_FACTS = (*_SPELLINGS, Fact.UNCACHED_TOKENS)
_USAGE_KEYS = frozenset(("usage", "usagemetadata", "tokenusage"))
# These hold what the model said, in which a key named `usage` or `cost` means something else.
_SAID = frozenset(("content", "parts", "text", "toolcalls", "arguments", "args", "input", "parsed", "tools"))
# Anthropic's and Bedrock's input count leaves out the cached tokens that are listed beside it.
_BESIDE_UNCACHED_INPUT = frozenset(("cachereadinputtokens", "cachecreationinputtokens"))
_MAX_DEPTH = 8
_MAX_REPR_CHARS = 4000


def usage_in_response(text: str, input_tokens: str | None, output_tokens: str | None) -> Usage:
    """Return the facts in a whole response. The counts are the span's own.

    A structured answer may have a `usage` of its own. So the object must have counts of tokens, and if both
    it and the span count the input or the output, they must agree on one of them.
    """
    usage = _first_mentions(parse_json(text), in_usage=False)
    inputs = usage.get(Fact.INPUT_TOKENS) or usage.get(Fact.UNCACHED_TOKENS), input_tokens
    agreements = [a == b for a, b in (inputs, (usage.get(Fact.OUTPUT_TOKENS), output_tokens)) if a and b]
    has_counts = any(fact.endswith("_tokens") for fact in usage)
    return usage if has_counts and any(agreements or [True]) else {}


def usage_in_attribute(text: str) -> Usage:
    """Return the facts in one of a convention's `usage_attributes`."""
    value = parse_json(text)
    if isinstance(value, str) and len(value) <= _MAX_REPR_CHARS:
        try:
            value = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
            return {}
    return _first_mentions(value, in_usage=True)


def _first_mentions(value: Any, *, in_usage: bool) -> Usage:
    """LangChain's response has its own usage object first, and then the provider's."""
    return dict(reversed(list(_find(value, in_usage=in_usage))))


def _find(value: Any, *, in_usage: bool, depth: int = 0) -> Iterator[tuple[Fact, str]]:
    """Yield an object's own facts before those of the objects inside it, which may be parts of them."""
    if isinstance(value, list):
        value = {str(at): item for at, item in enumerate(value[:1])}  # the other choices share the usage
    if not isinstance(value, dict) or depth > _MAX_DEPTH:
        return
    fields = {str(key).lower().replace("_", ""): item for key, item in value.items()}
    for name, item in fields.items():
        fact = _FACTS.get(name)
        if fact and isinstance(item, int | float | str) and (in_usage or fact is Fact.SERVICE_TIER):
            is_uncached = name == "inputtokens" and not _BESIDE_UNCACHED_INPUT.isdisjoint(fields)
            yield Fact.UNCACHED_TOKENS if is_uncached else fact, str(item)
    for name, item in fields.items():
        if isinstance(item, dict | list) and name not in _SAID:
            yield from _find(item, in_usage=in_usage or name in _USAGE_KEYS, depth=depth + 1)
