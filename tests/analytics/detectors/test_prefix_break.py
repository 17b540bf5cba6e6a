import pytest

from testkit.traces import Trace
from tests.support.conversations import prompt
from tests.support.steps import assessed

READ = "gen_ai.usage.cache_read.input_tokens"


def breaks(trace):
    return assessed(trace, "prefix_break")[1]


def cached(*pairs, trace=None, prompts=None, **call):
    """Return a trace with a call for each pair of prompt size and tokens read from the cache."""
    trace = trace or Trace()
    for turn, (size, read) in enumerate(pairs):
        trace.llm(size, attributes={READ: read, **(prompts(turn) if prompts else {})}, **call)
    return trace


def test_a_cache_collapse_names_the_call_the_changed_message_and_the_waste():
    def prompts(turn):
        return prompt(turn, edits={2: "Rewritten."} if turn > 1 else {})

    trace = cached((10_000, 0), (12_000, 10_000), (14_000, 2000), (16_000, 14_000), prompts=prompts)
    (found,) = breaks(trace)
    assert (found.span_id, found.evidence["first_differing_message"]) == (trace.spans[2].span_id.hex(), 2)
    assert found.evidence["wasted_tokens"] == 10_000
    assert found.wasted_usd == pytest.approx(10_000 * (2.5 - 1.25) / 1e6)
    assert (found.confidence, found.informational) == ("high", False)


def test_without_content_one_miss_is_informational_and_a_second_alerts():
    trace = cached((10_000, 0), (12_000, 10_000), (14_000, 0))
    (once,) = breaks(trace)
    (twice,) = breaks(cached((16_000, 0), trace=trace))
    assert (once.informational, twice.informational, twice.id) == (True, False, once.id)
    assert twice.evidence["wasted_tokens"] == 12_000 + 14_000
    assert "heuristic" in twice.summary


def test_a_clock_in_the_system_prompt_is_found_though_nothing_was_ever_cached():
    def prompts(turn):
        return prompt(turn, system=f"It is 2026-01-01T00:00:0{turn}Z. You answer questions.")

    (found,) = breaks(cached((10_000, 0), (12_000, 0), (14_000, 0), prompts=prompts))
    assert (found.evidence["first_differing_message"], found.evidence["breaks"]) == (0, 2)


def test_other_causes_of_a_cache_miss_are_not_reported():
    def warm():
        return cached((10_000, 0), (12_000, 10_000))

    traces = [
        cached((4000, 0), (5000, 4000), trace=warm()),  # a compaction
        cached((20_000, 0), trace=warm(), parent="aa" * 8),  # another thread
        cached((14_000, 0), trace=warm().tool("wait", seconds=400)),  # an expired cache
        cached((14_000, 0), trace=warm(), model="gpt-4o-mini"),  # another model's cache
        cached((10_000, 0), (12_000, 0), (14_000, 0), prompts=prompt),  # a provider that never caches
        cached((4000, 3000), (20_000, 3000), (40_000, 3000)),  # only the system prompt is cached
        cached((10_000, 0), (12_000, 10_000), (14_000, 0), prompts=prompt),  # the provider's own miss
    ]
    assert [breaks(trace) for trace in traces] == [[]] * len(traces)


def test_calls_without_cache_counts_or_messages_are_a_gap():
    blind, seeing = cached((2000, None), (3000, None)), cached((2000, 0), (3000, 2000))
    assert "no_prompt_prefix" in assessed(blind, "prefix_break")[0].gaps
    assert "no_prompt_prefix" not in assessed(seeing, "prefix_break")[0].gaps
