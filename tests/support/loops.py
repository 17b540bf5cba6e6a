"""Builds traces for the loop detector, and assesses them through the real decoder and conventions."""

import json
import random

from fleetlens_analytics.detectors.loops import assess
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.norm import NORMS
from fleetlens_core.settings import Settings
from testkit import datasets
from testkit.traces import Trace


def calling(calls, trace=None):
    """Return a trace with a model call before each `(tool, arguments, result)`."""
    trace = trace or Trace()
    for call in calls:
        trace.llm().tool(*call)
    return trace


def say(trace, role, text, *, task=None, **span):
    messages = task and json.dumps([{"role": "user", "parts": [{"type": "text", "content": task}]}])
    attributes = {"gen_ai.agent.name": role, "gen_ai.input.messages": messages}
    return trace.llm(text=text, attributes=attributes, **span)


def prose(seed, words=60):
    """Return a paragraph that shares about a tenth of its words with the paragraph of any other seed."""
    return " ".join(f"word{n}" for n in random.Random(seed).sample(range(5 * words), words))


def judged(trace, *, norm=None, **loops):
    """Return the assessment of the whole trace so far."""
    return _assessments(trace, norm, loops, whole=True)[-1]


def ever_flagged(trace, *, norm=None, **loops):
    """Assess the trace after each span, and return the lists of findings that were not empty."""
    return [each.findings for each in _assessments(trace, norm, loops, whole=False) if each.findings]


def _assessments(trace, norm, loops, *, whole):
    settings = Settings.model_validate({"loops": loops})
    learned = Learned({(NORMS, agent): norm for agent in (trace.agent, "shop")} if norm else {})
    (read,) = datasets.read([trace.request().SerializeToString()], settings)
    counts = [len(read.steps)] if whole else range(1, len(read.steps) + 1)
    return [assess(datasets.view(read, read.steps[:count], settings), settings, learned) for count in counts]
