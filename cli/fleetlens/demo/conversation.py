"""Builds the spans of one run, in the OpenTelemetry GenAI conventions."""

import json
from collections.abc import Callable
from random import Random
from typing import Any

from opentelemetry.trace import Span, StatusCode, Tracer, format_trace_id, set_span_in_context
from opentelemetry.util.types import AttributeValue

from fleetlens.demo.world import Agent
from fleetlens_core.clock import SECOND

_CHARS_PER_TOKEN = 4
_CACHE_BLOCK_TOKENS = 128


class Conversation:
    """Creates all of a run's spans at once. `end_at(span, instant)` schedules the end of each span."""

    def __init__(
        self,
        tracer: Tracer,
        end_at: Callable[[Span, int], None],
        rng: Random,
        agent: Agent,
        instructions: str,
        start: int,
        attributes: dict[str, AttributeValue],
    ) -> None:
        self.now = start
        self.instructions = instructions
        self._tracer, self._end_at, self._rng, self._agent = tracer, end_at, rng, agent
        self._model = rng.choice(agent.models)
        self._messages: list[dict[str, Any]] = []
        self._tokens = rng.randint(2200, 3200)
        self._cached = 0
        self._common = {"gen_ai.agent.name": agent.name, **attributes}
        root = {"gen_ai.operation.name": "invoke_agent", **self._common}
        self._root = tracer.start_span(f"invoke_agent {agent.name}", attributes=root, start_time=start)

    @property
    def trace_id(self) -> str:
        return format_trace_id(self._root.get_span_context().trace_id)

    def add_user_message(self, text: str) -> None:
        self._messages.append({"role": "user", "parts": [{"type": "text", "content": text}]})

    def rewrite_instructions(self, text: str) -> None:
        """Change the system prompt, which invalidates the provider's prompt cache."""
        self.instructions, self._cached = text, 0

    def use_tool(
        self, tool: str, arguments: dict[str, Any], result: str, *, tokens: int = 0, error: str = ""
    ) -> None:
        call_id = f"call_{self._rng.randbytes(8).hex()}"
        self._chat({"type": "tool_call", "id": call_id, "name": tool, "arguments": arguments}, "tool_calls")
        attributes = {
            "gen_ai.operation.name": "execute_tool",
            "gen_ai.tool.name": tool,
            "gen_ai.tool.call.id": call_id,
            "gen_ai.tool.call.arguments": json.dumps(arguments),
            "gen_ai.tool.call.result": result,
        }
        self._span(f"execute_tool {tool}", attributes, 0.6, error, result)
        reply = {"type": "tool_call_response", "id": call_id, "response": result}
        self._messages.append({"role": "tool", "parts": [reply]})
        self._tokens += tokens or len(result) // _CHARS_PER_TOKEN + self._rng.randint(80, 400)

    def answer(self, text: str) -> None:
        self._chat({"type": "text", "content": text}, "stop")

    def overflow(self, window: int) -> None:
        """Add a model call that fails because the prompt is over the context window."""
        message = (
            f"This model's maximum context length is {window} tokens."
            f" However, your messages resulted in {self._tokens} tokens."
        )
        self._span(f"chat {self._model}", self._request(), 0.3, "BadRequestError", message)

    def score(self, *, passed: bool) -> None:
        score: dict[str, AttributeValue] = {
            "gen_ai.evaluation.name": "task_success",
            "gen_ai.evaluation.score.value": float(passed),
        }
        self._root.add_event("gen_ai.evaluation.result", score, timestamp=self.now)

    def finish(self, error: str = "") -> None:
        if error:
            self._root.set_status(StatusCode.ERROR, error)
        self._end_at(self._root, self.now + 1)

    def _request(self) -> dict[str, AttributeValue]:
        return {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": self._agent.provider,
            "gen_ai.request.model": self._model,
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": self.instructions}]),
            "gen_ai.input.messages": json.dumps(self._messages),
        }

    def _chat(self, part: dict[str, Any], finish_reason: str) -> None:
        reply = {"role": "assistant", "parts": [part]}
        output_tokens = self._rng.randint(30, 160)
        attributes = self._request() | {
            "gen_ai.output.messages": json.dumps([reply | {"finish_reason": finish_reason}]),
            "gen_ai.response.model": self._model,
            "gen_ai.response.finish_reasons": [finish_reason],
            "gen_ai.usage.input_tokens": self._tokens,
            "gen_ai.usage.cache_read.input_tokens": self._cached,
            "gen_ai.usage.output_tokens": output_tokens,
        }
        self._span(f"chat {self._model}", attributes, 1.4)
        self._messages.append(reply)
        self._cached = self._tokens // _CACHE_BLOCK_TOKENS * _CACHE_BLOCK_TOKENS
        self._tokens += output_tokens

    def _span(
        self, name: str, attributes: dict[str, Any], seconds: float, error: str = "", message: str = ""
    ) -> None:
        parent = set_span_in_context(self._root)
        span = self._tracer.start_span(
            name, parent, attributes=self._common | attributes, start_time=self.now
        )
        if error:
            span.set_attribute("error.type", error)
            span.set_status(StatusCode.ERROR, message)
        self.now += int(seconds * self._rng.lognormvariate(0, 0.35) * SECOND)
        self._end_at(span, self.now)
