import json

import pytest

from fleetlens_analytics.detectors.context import assess
from fleetlens_analytics.detectors.context.screen import ContextScreen
from fleetlens_analytics.detectors.screens import ScreenContext
from fleetlens_core.model.learned import Learned
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import Trace

SETTINGS = Settings()


def conversation(counts, *, adds=1200, model="local:7b", shown=lambda texts: texts, cached=None):
    """Each call adds `adds` tokens of text, and reports its count. `shown` edits the history that is sent."""
    trace, texts = Trace(), []
    for turn, count in enumerate(counts):
        tokens = adds[turn] if isinstance(adds, list) else adds
        texts += [("assistant", f"Step {turn}")] * bool(turn) + [("user", f"{turn:03} " * tokens)]
        messages = [{"role": role, "content": text} for role, text in shown(texts)]
        attributes = {"gen_ai.input.messages": json.dumps(messages)}
        if cached:
            attributes["gen_ai.usage.cache_read.input_tokens"] = cached[turn]
        trace.llm(count, model=model, attributes=attributes)
    return datasets.read([trace.request().SerializeToString()], SETTINGS)[0]


def exhaustion(trace):
    found = assess(datasets.view(trace, trace.steps, SETTINGS), SETTINGS, Learned()).findings
    return next((each for each in found if each.kind == "context_exhausted"), None)


CUT = {
    "to half the window": ([1300, 2500, 3700, 2050], {}),
    "to a window of any size": ([1300, 2500, 3700, 4900, 6000, 6000, 6000], {}),
    "by dropping old messages": ([1300, 2500, 3700, 4900, 5700, 5550, 5810, 5620], {}),
    "in a dense script": ([1000, 2400, 3600, 3900, 3300, 3700, 3600, 3800], {"adds": 350}),
    "after one huge result": ([1300, 2500, 4096], {"adds": [1200, 1200, 30_000]}),
    "from the first call": ([2048], {"adds": 20_000}),
    "in small steps": ([7800, 7900, 8000, 8000, 8000], {"adds": [7800, 100, 100, 100, 100]}),
    "by a hosted model at its window": (
        [60_000, 120_000, 125_000, 124_000],
        {"adds": 60_000, "model": "gpt-4o"},
    ),
}


@pytest.mark.parametrize("name", CUT)
def test_a_prompt_that_the_server_cuts_is_exhaustion_and_fires_the_screen(name):
    counts, options = CUT[name]
    trace = conversation(counts, **options)
    found = exhaustion(trace)
    assert (found.evidence["sign"], found.informational) == ("silent_truncation", False)
    screen, context = ContextScreen(), ScreenContext(SETTINGS, Learned())
    assert {step.ended_at: screen.check(step, (), context) for step in trace.steps}[found.detected_at]


def masked(texts):
    return [(role, text if at >= len(texts) - 3 else "[omitted]") for at, (role, text) in enumerate(texts)]


WHOLE = {
    "growing": ([1300, 2500, 3700, 4900, 6100], {}),
    "trimmed by the agent": ([1300, 2500, 3700, 3700, 3700, 3700], {"shown": lambda texts: texts[-5:]}),
    "masked by the agent": ([1300, 2500, 2510, 2520, 2520, 2520], {"shown": masked}),
    "only new tokens counted": ([1300, 1210, 1210, 1210, 1210], {}),
    "only new tokens, of varied sizes": (
        [3000, 2048, 2900, 1700, 1700],
        {"adds": [3000, 2040, 2900, 1690, 1690]},
    ),
    "only new tokens, in a dense script": ([3000, 3000, 3000, 3000, 3000], {}),
    "cache reads and writes left out": ([1300, 4, 4, 4, 4], {}),
    "a reported cache left out": ([1300, 2500, 3700, 3700, 3700], {"cached": [0, 0, 0, 1200, 2400]}),
    "images recorded as text": ([1500, 2300, 3100, 3900, 4700], {"adds": 40_000}),
    "images that come and go": ([5000, 4700, 4750, 4400, 4400], {"adds": 100}),
    "reasoning dropped at each turn": ([1300, 4500, 3700, 6900, 6100, 9300, 8500], {}),
    "context editing far below the window": (
        [20_000, 40_000, 41_000, 40_500, 40_500],
        {"adds": 20_000, "model": "claude-sonnet-4-5"},
    ),
}


@pytest.mark.parametrize("name", WHOLE)
def test_a_count_that_stalls_for_another_reason_is_not_truncation(name):
    counts, options = WHOLE[name]
    assert exhaustion(conversation(counts, **options)) is None


def test_a_truncation_is_informational_once_the_agent_shortens_its_history():
    trace = conversation(
        [1300, 2500, 3700, 2050, 1300], shown=lambda texts: texts[-1:] if texts[8:] else texts
    )
    assert exhaustion(trace).informational
