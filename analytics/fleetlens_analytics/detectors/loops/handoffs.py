"""Finds the rounds in which agents pass a task back and forth while none of them works on it."""

import re
from collections.abc import Hashable, Iterator
from functools import lru_cache

from fleetlens_analytics.detectors.loops.evidence import Evidence, Series, Stall
from fleetlens_analytics.detectors.loops.findings import Loop
from fleetlens_analytics.detectors.loops.lanes import content
from fleetlens_analytics.detectors.loops.repeats import repeat_limits
from fleetlens_core.model.digest import Mark
from fleetlens_core.model.loop import Pattern
from fleetlens_core.model.step import Step, StepKind
from fleetlens_core.settings.analytics import LoopSettings

_HANDOFF = re.compile(
    r"transfer[_ ]?(?:back[_ ]?)?to|hand[_ ]?(?:off|over)|(?:delegate|route)[_ ]?to", re.IGNORECASE
)
# A handoff message is a sentence or two. A longer text may be real work.
_MAX_HANDOFF_CHARS = 300
_MAX_HANDOFF_TOKENS = 100


def find_handoff_loops(steps: list[Step], settings: LoopSettings) -> Iterator[Loop]:
    """`steps` are the whole run's, not one lane's, because a handoff goes from one agent to another."""
    if not any(map(is_handoff, steps)):
        return
    chain: list[Step] = []
    done: set[Hashable] = set()
    for step in steps:
        if _is_work(step, done):
            yield from _loops_in_chain(chain, steps, settings, ongoing=False)
            chain = []
        elif is_handoff(step):
            # A reply that announces a handoff and the tool call that performs it count as one handoff.
            if chain and chain[-1].kind is StepKind.LLM and step.kind is StepKind.TOOL:
                chain.pop()
            if not chain or (_route(step) != _route(chain[-1]) and step.started_at >= chain[-1].ended_at):
                chain.append(step)
    yield from _loops_in_chain(chain, steps, settings, ongoing=True)


@lru_cache(maxsize=4096)
def is_handoff_tool(tool: str) -> bool:
    return bool(_HANDOFF.search(tool))


def _route(step: Step) -> Hashable:
    """Return the agent that hands off, and the tool that it uses."""
    requests = content(step).requests
    return (step.agent, step.tool or (requests[0].tool if requests else ""))


def is_handoff(step: Step) -> bool:
    if step.kind is StepKind.TOOL:
        return is_handoff_tool(step.tool or step.name)
    digests = content(step)
    announced = digests.output is not None and Mark.HANDS_OFF in digests.output.marks
    return announced or any(is_handoff_tool(request.tool) for request in digests.requests)


def _is_work(step: Step, done: set[Hashable]) -> bool:
    digests = content(step)
    if step.kind is not StepKind.TOOL:
        if digests.output is None and not digests.requests:
            return (step.output_tokens or 0) > _MAX_HANDOFF_TOKENS
        long = digests.output is not None and digests.output.chars > _MAX_HANDOFF_CHARS
        # A worker answers its supervisor without handing anything off.
        answered = step.finish_reason == "stop" and not digests.requests and not is_handoff(step)
        return (long or answered) and _is_new(digests.output and digests.output.fingerprint, done)
    if is_handoff(step) and not (digests.arguments and digests.arguments.chars > _MAX_HANDOFF_CHARS):
        return False
    if digests.arguments is None:
        return True
    return _is_new(
        (step.tool, digests.arguments.fingerprint, digests.result and digests.result.fingerprint), done
    )


def _is_new(key: Hashable, done: set[Hashable]) -> bool:
    new = key not in done
    done.add(key)
    return new


def _loops_in_chain(
    chain: list[Step], lane: list[Step], settings: LoopSettings, *, ongoing: bool
) -> Iterator[Loop]:
    """A round ends each time that the task takes a route that it has taken before."""
    visits: dict[Hashable, tuple[int, Series]] = {}
    for at, step in enumerate(chain):
        if _route(step) in visits:
            last, series = visits[_route(step)]
            series.add(chain[last + 1 : at + 1], Stall.HANDED_BACK)
        else:
            series = Series([chain[: at + 1]], Evidence(repeat_limits(settings)))
        visits[_route(step)] = at, series
    for _, series in visits.values():
        if series.suspected_by and (ongoing or series.confirmed_by):
            yield Loop(
                pattern=Pattern.HANDOFF,
                subject="handoffs",
                sentence="Agents handed the task back and forth {rounds} times with no work in between",
                rounds=series.rounds,
                detected_by=series.suspected_by,
                confirmed_by=series.confirmed_by,
                lane=lane,
                ongoing=ongoing,
                evidence={"reason": Stall.HANDED_BACK.reason},
            )
