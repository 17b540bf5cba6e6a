import pytest

from fleetlens_analytics.detectors import model_changed, prefix_break
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import Trace
from tests.support.conversations import prompt
from tests.support.shared import needs_data

READ = "gen_ai.usage.cache_read.input_tokens"


def cached(*pairs, trace=None, prompts=None, **call):
    """Calls of (prompt size, tokens read from the cache)."""
    trace = trace or Trace()
    for turn, (size, read) in enumerate(pairs):
        trace.llm(size, attributes={READ: read, **(prompts(turn) if prompts else {})}, **call)
    return trace


def test_a_collapse_names_the_call_the_message_and_the_waste(fleet):
    def prompts(turn):
        return prompt(turn, edits={2: "Rewritten."} if turn > 1 else {})

    trace = cached((10_000, 0), (12_000, 10_000), (14_000, 2000), (16_000, 14_000), prompts=prompts)
    fleet.send(trace)
    (found,) = fleet.findings("prefix_break")
    assert (found.span_id, found.evidence["first_differing_message"]) == (trace.spans[2].span_id.hex(), 2)
    assert found.evidence["wasted_tokens"] == 10_000
    assert found.wasted_usd == pytest.approx(10_000 * (2.5 - 1.25) / 1e6)
    assert (found.confidence, found.informational) == ("high", False)


def test_without_content_one_miss_is_informational_and_a_second_pages(fleet):
    trace = cached((10_000, 0), (12_000, 10_000), (14_000, 0))
    fleet.send(trace)
    (once,) = fleet.findings("prefix_break")
    fleet.send(cached((16_000, 0), trace=trace))
    (twice,) = fleet.findings("prefix_break")
    assert (once.informational, twice.informational, twice.id) == (True, False, once.id)
    assert twice.evidence["wasted_tokens"] == 12_000 + 14_000
    assert "heuristic" in twice.summary


def test_a_clock_in_the_system_prompt_is_found_though_nothing_was_ever_cached(fleet):
    def prompts(turn):
        return prompt(turn, system=f"It is 2026-01-01T00:00:0{turn}Z. You answer questions.")

    fleet.send(cached((10_000, 0), (12_000, 0), (14_000, 0), prompts=prompts))
    (found,) = fleet.findings("prefix_break")
    assert (found.evidence["first_differing_message"], found.evidence["breaks"]) == (0, 2)


def test_look_alikes_are_no_break(fleet):
    def warm():
        return cached((10_000, 0), (12_000, 10_000))

    fleet.send(
        cached((4000, 0), (5000, 4000), trace=warm()),  # a compaction
        cached((20_000, 0), trace=warm(), parent="aa" * 8),  # another thread
        cached((14_000, 0), trace=warm().tool("wait", seconds=400)),  # an expired cache
        cached((14_000, 0), trace=warm(), model="gpt-4o-mini"),  # another model's cache
        cached((10_000, 0), (12_000, 0), (14_000, 0), prompts=prompt),  # a provider that never caches
        cached((4000, 3000), (20_000, 3000), (40_000, 3000)),  # only the system prompt is cached
        cached((10_000, 0), (12_000, 10_000), (14_000, 0), prompts=prompt),  # the provider's own miss
    )
    assert len(fleet.runs()) == 7
    assert not fleet.findings("prefix_break")


def test_neither_cache_counts_nor_messages_is_a_gap(fleet):
    blind, seeing = cached((2000, None), (3000, None)), cached((2000, 0), (3000, 2000))
    fleet.send(blind, seeing)
    assert "no_prompt_prefix" in fleet.run(blind).gaps
    assert "no_prompt_prefix" not in fleet.run(seeing).gaps


@needs_data
def test_no_framework_run_has_a_prefix_break_or_a_changed_model_at_any_point():
    settings = Settings()
    views = [
        (scenario, view)
        for scenario in datasets.scenarios(settings)
        for trace in scenario.traces
        for _, view in datasets.prefixes(trace, settings)
    ]
    assert views
    for scenario, view in views:
        for detector in (prefix_break, model_changed):
            assert not detector.assess(view, settings, Learned()).findings, (scenario.case, scenario.name)
