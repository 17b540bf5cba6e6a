"""Agents that pass a task back and forth while none of them works on it."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from functools import lru_cache

from fleetlens_analytics.detectors.loops.loop import Loop
from fleetlens_analytics.detectors.loops.moves import content
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.loops import LoopSettings

_HANDOFF = re.compile(
    r"transfer[_ ]?(?:back[_ ]?)?to|hand[_ ]?(?:off|over)|(?:delegate|route)[_ ]?to", re.IGNORECASE
)
# An excuse takes a sentence or two. Anything longer may be the work itself.
_EXCUSE_CHARS = 300
_EXCUSE_TOKENS = 100


def find(steps: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """`steps` are the whole run's, since a handoff leaves its scope."""
    if not any(map(_is_handoff, steps)):
        return
    chain: list[Step] = []
    done: set[Hashable] = set()
    for step in steps:
        if _is_work(step, done):
            yield from _judge(chain, steps, settings, ongoing=False)
            chain = []
        elif _is_handoff(step):
            # A reply that announces a handoff, and the tool that makes it, are one handoff.
            if chain and chain[-1].kind is StepKind.LLM and step.kind is StepKind.TOOL:
                chain.pop()
            if not chain or (_leg(step) != _leg(chain[-1]) and step.started_at >= chain[-1].ended_at):
                chain.append(step)
    yield from _judge(chain, steps, settings, ongoing=True)


@lru_cache(maxsize=4096)
def names_handoff(tool: str) -> bool:
    return bool(_HANDOFF.search(tool))


def _leg(step: Step) -> Hashable:
    requests = content(step).requests
    return (step.agent, step.tool or (requests[0].tool if requests else ""))


def _is_handoff(step: Step) -> bool:
    if step.kind is StepKind.TOOL:
        return names_handoff(step.tool or step.name)
    said = content(step)
    announced = said.output is not None and Mark.HANDS_OFF in said.output.marks
    return announced or any(names_handoff(request.tool) for request in said.requests)


def _is_work(step: Step, done: set[Hashable]) -> bool:
    said = content(step)
    if step.kind is not StepKind.TOOL:
        if said.output is None and not said.requests:
            return (step.output_tokens or 0) > _EXCUSE_TOKENS
        long = said.output is not None and said.output.chars > _EXCUSE_CHARS
        # A supervisor's worker answers without passing anything on.
        answered = step.finish_reason == "stop" and not said.requests and not _is_handoff(step)
        return (long or answered) and _is_new(said.output and said.output.fingerprint, done)
    if _is_handoff(step) and not (said.arguments and said.arguments.chars > _EXCUSE_CHARS):
        return False
    if said.arguments is None:
        return True
    return _is_new((step.tool, said.arguments.fingerprint, said.result and said.result.fingerprint), done)


def _is_new(key: Hashable, done: set[Hashable]) -> bool:
    new = key not in done
    done.add(key)
    return new


def _judge(chain: list[Step], lane: list[Step], settings: LoopSettings, *, ongoing: bool) -> Iterator[Loop]:
    needed = settings.repeats - 1
    visits: Counter[Hashable] = Counter()
    worn: list[Hashable] = []
    for step in chain:
        visits[_leg(step)] += 1
        if visits[_leg(step)] == needed:
            worn.append(_leg(step))
        if len(worn) == 2:
            rounds: list[list[Step]] = []
            for each in chain:
                if _leg(each) == worn[0]:
                    rounds.append([])
                if rounds:
                    rounds[-1].append(each)
            yield Loop(
                pattern=Pattern.HANDOFF,
                subject="handoffs",
                claim="Agents handed the task back and forth {rounds} times with no work in between",
                rounds=rounds,
                decisive=step,
                lane=lane,
                ongoing=ongoing,
            )
            return
