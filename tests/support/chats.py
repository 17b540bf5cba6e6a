"""A builder for runs whose model calls record the whole conversation."""

import json

from fleetlens_core.model.symptom import symptoms_in
from testkit.traces import Trace

QUESTION = "Where is my order 8387, the blue kettle?"
ANSWER = "It left the warehouse on Monday."
REFUSAL = "I'm sorry, but I can't help with that."


def message(role, text):
    return {"role": role, "parts": [{"type": "text", "content": text}]}


class Chat(Trace):
    def __init__(self, question=QUESTION, *, system="You answer questions about orders.", **trace):
        super().__init__(**trace)
        self.history = [message("system", system), message("user", question)]

    def say(self, *parts, attributes=None, **span):
        """Add a model call. Each part of its reply is a text or a GenAI part."""
        parts = [{"type": "text", "content": each} if isinstance(each, str) else each for each in parts]
        reply = {"role": "assistant", "parts": parts}
        content = {
            "gen_ai.input.messages": json.dumps(self.history),
            "gen_ai.output.messages": json.dumps([reply]),
        }
        self.history.append(reply)
        return self.llm(attributes={**content, **(attributes or {})}, **span)

    def ask_for(self, tool, arguments=None, **call):
        request = {"type": "tool_call", "id": f"call_{len(self.history)}", "name": tool}
        return self.say({**request, "arguments": arguments or {"order": 8387}}, **call)

    def use(self, tool="find_order", result="shipped", *, error=None):
        call_id = f"call_{len(self.history)}"
        self.ask_for(tool).tool(tool, None, result, attributes={"gen_ai.tool.call.id": call_id}, error=error)
        return self.returned(result or error, call_id)

    def returned(self, result, call_id=None):
        call_id = call_id or f"call_{len(self.history) - 1}"
        part = {"type": "tool_call_response", "id": call_id, "response": result}
        self.history.append({"role": "tool", "parts": [part]})
        return self

    def user(self, text):
        self.history.append(message("user", text))
        return self

    def as_role(self, system, question=QUESTION):
        """Start another conversation in the same run."""
        self.history = [message("system", system), message("user", question)]
        return self


def symptoms_of(fleet, trace):
    return symptoms_in(fleet.run(trace).measures)
