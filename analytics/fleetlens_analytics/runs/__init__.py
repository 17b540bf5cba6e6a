"""Steps in, run summaries out.

Start with `revision.py`, which makes the next summary of a `Trace` (`trace.py`). It corrects wrong clocks
(`clock_offsets.py`, `clock_detection.py`) and calls `assemble.py`, which uses these files in order:

1. `merging.py` removes repeated spans, `agent_events.py` merges a coding agent's log events into its spans,
   and `tree.py` finds each span's place in the trace.
2. `calls.py` and `tools.py` find the model calls and tool calls, each once. `same_call.py` and
   `tool_spans.py` compare spans, and `tool_loops.py` tells a span that covers a whole loop from a call.
3. `totals.py` adds up the tokens and the cost, with `prices.py`. `environment_cost.py` prices tool time.
4. `identity.py`, `outcome.py`, `scores.py` and `gaps.py` fill in the rest of the summary.

A long open run is mostly updated from its latest steps alone, which `tail.py` explains.

The result of assembling is a `RunView` (`view.py`), which detectors read. `threads.py` groups its calls into
conversations.

`links.py` is a job that joins facts across traces, with the help of `copies.py` and `second_records.py`.
"""
