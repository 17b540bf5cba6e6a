"""A harness that asks Fleetlens after every step whether its own run is looping, and stops if so.

    fleetlens serve &
    python examples/stop_own_run.py

The agent here is a stand-in that is stuck on purpose. `should_stop` is the part to copy.
"""

import argparse
import json
import os
import time

import httpx
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Tracer, format_trace_id


def should_stop(api: httpx.Client, trace_id: str) -> str | None:
    """The reason to stop, if there is one. Trouble with monitoring never stops the agent."""
    try:
        reply = api.get(f"/api/v1/runs/{trace_id}")
        if reply.status_code == 404:  # its first spans are still on their way
            return None
        loop = reply.raise_for_status().json()["loop"]
    except httpx.HTTPError as error:
        print(f"Could not ask Fleetlens: {error}")
        return None
    if loop["looping"] and loop["confidence"] == "high":
        return f"{loop['pattern']} of {loop['subject']}, {loop['rounds']} rounds"
    return None


def take_step(tracer: Tracer) -> None:
    call = {"gen_ai.operation.name": "chat", "gen_ai.request.model": "gpt-4o"}
    with tracer.start_as_current_span("chat gpt-4o", attributes=call):
        time.sleep(0.5)
    tool = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": "lookup_order",
        "gen_ai.tool.call.arguments": json.dumps({"order": "A-7"}),
    }
    with tracer.start_as_current_span("execute_tool lookup_order", attributes=tool) as span:
        span.set_attribute("gen_ai.tool.call.result", "No such order")


def main() -> None:
    parser = argparse.ArgumentParser(description="Run a stuck agent until Fleetlens says that it is looping.")
    parser.add_argument("--api", default="http://127.0.0.1:8420")
    parser.add_argument("--otlp", default="http://127.0.0.1:4318")
    parser.add_argument("--max-steps", type=int, default=200)
    options = parser.parse_args()
    # With access tokens configured, this one needs the scopes `ingest` and `read`.
    token = os.environ.get("AGENT_TOKEN")
    headers = {"Authorization": f"Bearer {token}"} if token else {}

    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    exporter = OTLPSpanExporter(f"{options.otlp}/v1/traces", headers=headers)
    # The verdict can be no fresher than the spans, which by default wait 5 s to be sent.
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    tracer = provider.get_tracer("harness")

    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
    with (
        httpx.Client(base_url=options.api, headers=headers, timeout=2) as api,
        tracer.start_as_current_span("invoke_agent support", attributes=agent) as root,
    ):
        trace_id = format_trace_id(root.get_span_context().trace_id)
        for step in range(1, options.max_steps + 1):
            take_step(tracer)
            if reason := should_stop(api, trace_id):
                print(f"Stopped run {trace_id} after {step} steps: {reason}")
                break
        else:
            print(f"Run {trace_id} used all of its {options.max_steps} steps")
    provider.shutdown()


if __name__ == "__main__":
    main()
