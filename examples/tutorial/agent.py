"""A small support agent with one tool. It has no instrumentation."""

import json
import sys

from openai import OpenAI

client = OpenAI(base_url="http://127.0.0.1:9000/v1", api_key="not needed")

ORDERS = {"A-1": "It was shipped on Monday."}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "look_up_order",
            "parameters": {"type": "object", "properties": {"order": {"type": "string"}}},
        },
    }
]


def look_up_order(order: str) -> str:
    return ORDERS.get(order, "No such order.")


def answer(question: str) -> str:
    messages = [{"role": "user", "content": question}]
    for _ in range(15):
        reply = client.chat.completions.create(model="gpt-4o", messages=messages, tools=TOOLS)
        message = reply.choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls:
            result = look_up_order(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return "Sorry, I ran out of steps."


if __name__ == "__main__":
    print(answer(sys.argv[1]))
