"""Messages that were sent field by field, in attributes or in events."""

import re
from functools import lru_cache
from typing import Any

from fleetlens_core.conventions.messages import parsed

MESSAGE_EVENTS = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
CHOICE_EVENT = "gen_ai.choice"
# These hold content under the same attributes as a span does.
DETAIL_EVENTS = (
    "gen_ai.client.inference.operation.details",
    "gen_ai.content.prompt",
    "gen_ai.content.completion",
)

_WRAPPERS = re.compile(r"\b(message|message_content|tool_call)\.")
_DEEPEST_FIELD = 8
WHOLE = "whole"  # Azure's SDKs put an event's whole body, as JSON, in one attribute

Flat = tuple[str, ...]
"""A flattened message: each field's path, then its value."""


def unflatten(flat: Flat) -> Any:
    message: dict[str, Any] = {}
    for path, value in zip(flat[::2], flat[1::2], strict=True):
        *parents, leaf = _steps(path)
        holder = message
        for step in parents:
            if not isinstance(holder.get(step), dict):
                holder[step] = {}
            holder = holder[step]
        holder[leaf] = value
    if isinstance(whole := message.get(WHOLE), str) and isinstance(fields := parsed(whole), dict):
        return {**message, **fields}
    return _with_lists(message)


@lru_cache(maxsize=1024)
def _steps(path: str) -> list[str]:
    return _WRAPPERS.sub("", path).split(".", _DEEPEST_FIELD)


def _with_lists(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    if value and all(key.isdigit() for key in value):
        return [_with_lists(value[key]) for key in sorted(value, key=lambda key: (len(key), key))]
    return {key: _with_lists(inner) for key, inner in value.items()}
