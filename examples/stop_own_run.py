"""A plain agent loop that stops when Fleetlens says so.

    fleetlens serve &
    python examples/stop_own_run.py

The agent here is a stand-in that is stuck on purpose. The lines with `guard` are the part to copy.
"""

import argparse
import json
import os
import time

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from fleetlens_guard import Guard, RunStopped

tracer = trace.get_tracer("harness")


def take_step() -> None:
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
    parser = argparse.ArgumentParser(description="Run a stuck agent until Fleetlens stops it.")
    parser.add_argument("--api", default="http://127.0.0.1:8420")
    parser.add_argument("--otlp", default="http://127.0.0.1:4318")
    parser.add_argument("--max-steps", type=int, default=200)
    options = parser.parse_args()
    # With access tokens configured, this one needs the scopes `ingest` and `verdict`.
    token = os.environ.get("AGENT_TOKEN")

    provider = TracerProvider(resource=Resource({"service.name": "shop"}))
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    exporter = OTLPSpanExporter(f"{options.otlp}/v1/traces", headers=headers)
    # The verdict can be no fresher than the spans, which by default wait 5 s to be sent.
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=500))
    trace.set_tracer_provider(provider)
    guard = Guard(options.api, token)

    agent = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": "support"}
    steps = 0
    try:
        with tracer.start_as_current_span("invoke_agent support", attributes=agent):
            while steps < options.max_steps:
                guard.check()
                take_step()
                steps += 1
        print(f"The run used all of its {steps} steps")
    except RunStopped as stop:
        print(f"Stopped run {stop.trace_id} after {steps} steps: {stop.reason}")
    provider.shutdown()


if __name__ == "__main__":
    main()
