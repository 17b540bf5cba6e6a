"""Checks a requested tool call against the tool definitions that the model was given.

Only the top level of the arguments is checked, for `required`, `type` and `enum`. That costs a few
dictionary look-ups for each call, where a full JSON Schema validator would cost more than the whole span.
"""

from typing import Any

from fleetlens_collector.normalising.texts import Texts
from fleetlens_core.conventions.messages import RequestedCall, parse_json, unflatten
from fleetlens_core.conventions.tool_definitions import read_tool_definitions

_MAX_TOOL_SETS = 64
_TYPES = {
    "string": (str,),
    "integer": (int, float),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
}


class ToolSchemas:
    """Holds the parsed definitions of the latest sets of tools, because every model call repeats them."""

    def __init__(self) -> None:
        self._parsed: dict[int, dict[str, Any]] = {}

    def rejects(self, call: RequestedCall, texts: Texts) -> bool:
        """Return True if all definitions were recorded, and the call fits none of them."""
        if not (definitions := _whole_definitions(texts)):
            return False
        if call.tool not in definitions:
            return True
        if (schemas := self._parsed.get(key := hash(definitions))) is None:
            if len(self._parsed) >= _MAX_TOOL_SETS:
                self._parsed.clear()
            tools = read_tool_definitions(texts.tool_definitions or list(map(unflatten, texts.tools)))
            schemas = self._parsed[key] = {tool.name: tool.parameters for tool in tools}
        arguments = parse_json(call.arguments) if isinstance(call.arguments, str) else call.arguments
        return _breaks(arguments, schemas.get(call.tool))


def _whole_definitions(texts: Texts) -> str:
    """Return the tool definitions as one text, or "" if the sender may have left some out."""
    if texts.tool_definitions:
        return texts.tool_definitions if texts.tool_definitions.endswith("]") else ""
    return "" if texts.dropped_attributes else " ".join(map(" ".join, texts.tools))


def _breaks(arguments: Any, schema: Any) -> bool:
    if not (isinstance(arguments, dict) and isinstance(schema, dict)):
        return False
    required, fields = schema.get("required"), schema.get("properties")
    if isinstance(required, list) and any(isinstance(n, str) and n not in arguments for n in required):
        return True
    return isinstance(fields, dict) and any(_is_wrong(arguments[n], fields.get(n)) for n in arguments)


def _is_wrong(value: Any, field: Any) -> bool:
    if value is None or not isinstance(field, dict):
        return False  # models often send null for an argument that they leave out
    kind, choices = field.get("type"), field.get("enum")
    if isinstance(choices, list) and value not in choices:
        return True
    return isinstance(kind, str) and kind in _TYPES and type(value) not in _TYPES[kind]
