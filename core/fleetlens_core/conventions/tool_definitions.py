"""Reads the definitions of the tools that a model call offers, in each provider's format."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fleetlens_core.conventions.messages import first_text, first_value, parse_json

_WRAPPERS = ("tool", "json_schema", "function", "function_declarations", "toolSpec", "tools")
_MAX_DEPTH = 8


class ToolDefinition(NamedTuple):
    name: str
    description: str
    parameters: Any


def read_tool_definitions(value: Any, depth: int = 0) -> Iterator[ToolDefinition]:
    """Yield the tools in JSON text or decoded JSON. Text that was cut short has none."""
    value = parse_json(value) if isinstance(value, str) and value else value
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, list):
        for each in value:
            yield from read_tool_definitions(each, depth + 1)
    elif isinstance(value, dict):
        if (inner := first_value(value, *_WRAPPERS)) is not None and "name" not in value:
            yield from read_tool_definitions(inner, depth + 1)
        elif name := first_text(value, "name", "type"):
            parameters = first_value(value, "parameters", "input_schema", "inputSchema")
            if isinstance(parameters, str) and parameters:
                parameters = parse_json(parameters)
            yield ToolDefinition(name, first_text(value, "description"), parameters)
