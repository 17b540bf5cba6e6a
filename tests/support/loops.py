"""Builds traces for the loop detector, and assesses them through the real decoder and conventions."""

import json
import random

from fleetlens_analytics.detectors.loops import assess
from fleetlens_analytics.detectors.registry import new_screens
from fleetlens_analytics.detectors.screens import ScreenContext
from fleetlens_core.clock import SECOND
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


def ever_confirmed(trace, **options):
    return any(finding.confidence == "high" for each in ever_flagged(trace, **options) for finding in each)


class Chat:
    """One agent's conversation. Each model call is sent the whole history, as in a real agent."""

    def __init__(self, request, trace=None, system="You are an assistant."):
        self.trace, self.system, self.messages = trace or Trace(), system, []
        self.hears(request)

    def hears(self, text):
        self.messages.append({"role": "user", "parts": [{"type": "text", "content": text}]})
        return self

    def says(self, text, **span):
        return self._call([{"type": "text", "content": text}] if text else [], **span)

    def calls(self, tool, arguments, result, *, pause=0):
        call_id = f"call{len(self.trace.spans)}"
        self.trace.now += pause * SECOND
        self._call([{"type": "tool_call", "id": call_id, "name": tool, "arguments": arguments}])
        self.trace.tool(tool, arguments, result, attributes={"gen_ai.tool.call.id": call_id})
        answer = {"type": "tool_call_response", "id": call_id, "response": result}
        self.messages.append({"role": "tool", "parts": [answer]})
        return self

    def _call(self, parts, attributes=None, **span):
        reply = {"role": "assistant", "parts": parts}
        texts = {
            "gen_ai.system_instructions": json.dumps([{"type": "text", "content": self.system}]),
            "gen_ai.input.messages": json.dumps(self.messages),
            "gen_ai.output.messages": json.dumps([reply]),
        }
        self.trace.llm(attributes=texts | (attributes or {}), **span)
        self.messages.append(reply)
        return self


def _assessments(trace, norm, loops, *, whole):
    settings = Settings.model_validate({"loops": loops})
    learned = Learned({(NORMS, agent): norm for agent in (trace.agent, "shop")} if norm else {})
    (read,) = datasets.read([trace.request().SerializeToString()], settings)
    counts = [len(read.steps)] if whole else range(1, len(read.steps) + 1)
    found = [assess(datasets.view(read, read.steps[:count], settings), settings, learned) for count in counts]
    if not whole and not read.scores:  # the tracker itself watches scores
        _check_screens(read.steps, found, ScreenContext(settings, learned))
    return found


def _check_screens(steps, assessments, context):
    """A busy tracker assesses a run only when a screen fires, so one must fire with each new finding."""
    screens, seen = new_screens(), set()
    for at, (step, assessment) in enumerate(zip(steps, assessments, strict=True)):
        fired = screens.check(step, context, has_findings=bool(seen))
        raised = {(finding.id, finding.confidence) for finding in assessment.findings} - seen
        is_root = not step.parent_span_id  # the run is about to close
        assert fired or is_root or not raised, f"no screen fired at step {at}, which raised {raised}"
        seen |= raised
