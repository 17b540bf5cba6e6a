"""Builders for model calls that continue one conversation."""

import json

from testkit.traces import Trace

TOO_LONG = (
    "This model's maximum context length is {} tokens. However, your messages resulted in 999999 tokens."
)


def calls(*sizes, trace=None, **call):
    """Return a trace with one model call for each prompt size."""
    trace = trace or Trace()
    for size in sizes:
        trace.llm(size, **call)
    return trace


def prompt(turns, *, system="You answer questions about orders.", task="Where is my order?", edits=None):
    """Return the attributes of a conversation after `turns` exchanges. `edits` replaces texts by index."""
    texts = [("system", system), ("user", task)]
    for turn in range(turns):
        texts += [("assistant", f"Step {turn} of: {task}"), ("user", f"Go on from step {turn}.")]
    messages = [
        {"role": role, "parts": [{"type": "text", "content": (edits or {}).get(index, text)}]}
        for index, (role, text) in enumerate(texts)
    ]
    return {"gen_ai.input.messages": json.dumps(messages)}
