"""Compares runs with the `truth.json` of a framework's scenario."""

import json

SUMS = ("llm_calls", "failed_llm_calls", "input_tokens", "output_tokens", "tool_calls")
# These cases record neither tool spans nor content, so their number of tool calls is unknown.
TOOLS_UNSEEN = {"anthropic_sdk", "openai_otel_v2"}


def requests(scenario):
    return sorted(path for path in scenario.iterdir() if path.stem.isdigit())


def truth(scenario):
    return json.loads((scenario / "truth.json").read_text())


def differences(scenarios, runs):
    """Return each wrong count as (found, true). `runs` are dicts with the API's fields."""
    wrong = {}
    for scenario in scenarios:
        true = truth(scenario)
        own = [run for run in runs if run["trace_id"] in true["trace_ids"]]
        found = {name: _total(sum, own, name) for name in SUMS}
        found |= {"peak_context_tokens": _total(max, own, "peak_context_tokens"), "runs": len(own)}
        true["runs"] = 2 if true["scenario"] == "interrupt" else 1
        if true["case"] == "openai_otel_v2":
            true["runs"] = len(true["trace_ids"])
        if true["case"] in TOOLS_UNSEEN:
            true["tool_calls"] = None
        wrong |= {
            f"{true['case']}/{true['scenario']} {k}": (v, true[k]) for k, v in found.items() if v != true[k]
        }
    return wrong


def _total(combine, runs, name):
    known = [run[name] for run in runs if run[name] is not None]
    return combine(known) if known else None
