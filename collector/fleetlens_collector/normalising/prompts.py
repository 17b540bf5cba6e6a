"""Collects a batch's distinct prompts. A prompt is a model call's system message and tool definitions."""

from collections.abc import Iterator
from itertools import takewhile
from typing import Any

import msgspec
import pyarrow as pa

from fleetlens_collector.digests import exact_hash
from fleetlens_collector.normalising.content import DigestedContent
from fleetlens_collector.normalising.inputs import parse_message
from fleetlens_collector.normalising.texts import Texts
from fleetlens_core.conventions.envelopes import input_items, is_withheld
from fleetlens_core.conventions.messages import unflatten
from fleetlens_core.conventions.tool_definitions import read_tool_definitions

_SCHEMA = pa.schema([("id", pa.uint64()), ("trace_id", pa.large_string()), ("text", pa.large_string())])


class Prompts:
    """Every model call repeats its prompt, so each distinct prompt of the batch is parsed only once."""

    def __init__(self) -> None:
        self._rows: dict[int, dict[str, Any]] = {}
        self._tool_texts: dict[object, str] = {}

    def add(self, trace_id: str, texts: Texts, digested: DigestedContent) -> None:
        """Keep the call's prompt, if it has one, and set `instructions` in its content."""
        content = digested.content
        sent = _sent_tools(texts, in_messages="tool_definitions" in content.filled)
        if (tools := self._tool_texts.get(sent)) is None:
            tools = self._tool_texts[sent] = "\n".join(sorted(set(_tool_texts(sent))))
        if digested.system_message is None and not tools:
            return
        prompt_id = exact_hash(f"{content.system} {tools}")
        if prompt_id not in self._rows:
            system = parse_message(digested.system_message).text if digested.system_message else ""
            text = f"{system}\n{tools}"
            self._rows[prompt_id] = {"id": prompt_id, "trace_id": trace_id, "text": text}
        content.instructions = prompt_id

    def table(self) -> pa.Table:
        """Return a row for each prompt. It names the first trace that has it, so that erasure finds it."""
        return pa.Table.from_pylist(list(self._rows.values()), _SCHEMA)


def _sent_tools(texts: Texts, *, in_messages: bool) -> tuple[Any, ...]:
    """Return the tool definitions as JSON texts or as `FlatMessage`s, from wherever the span has them."""
    if texts.tool_definitions and not is_withheld(texts.tool_definitions):
        return (texts.tool_definitions,)
    if texts.tools or not in_messages:
        return tuple(texts.tools)
    messages = map(parse_message, reversed(texts.sent or input_items(texts.input or "")))
    return tuple(each.text for each in takewhile(lambda each: each.role == "tool_definitions", messages))


def _tool_texts(sent: tuple[Any, ...]) -> Iterator[str]:
    """Write each tool in one form, whatever the order of its keys and the spacing of its JSON."""
    for tool in read_tool_definitions(
        [unflatten(each) if isinstance(each, tuple) else each for each in sent]
    ):
        text = f"Tool {tool.name}: {tool.description}"
        if tool.parameters:
            schema = msgspec.json.format(msgspec.json.encode(tool.parameters, order="sorted"), indent=0)
            text += f"\nParameters of {tool.name}: {schema.decode()}"
        yield text
