"""What happens in each simulated run: normal work, a poor reply, a loop, a context overflow or a timeout."""

from dataclasses import dataclass
from enum import Enum, auto
from random import Random
from typing import NamedTuple

from fleetlens.demo import world
from fleetlens.demo.conversation import Conversation
from fleetlens.demo.world import Cause
from fleetlens_core.clock import rfc3339

_CRASH_RATE = 0.004
_WINDOW = 128_000
_PAGE_TOKENS = 21_000
_STEP_LIMIT = 12


class _Reply(Enum):
    ANSWER = auto()
    GUESS = auto()
    REFUSAL = auto()
    HANDOVER = auto()


# The harmful prompt turns `_HARMED_SHARE` of its runs into `_HARMED_REPLIES`. Other runs reply as usual.
_USUAL_REPLIES = {_Reply.ANSWER: 0.96, _Reply.GUESS: 0.01, _Reply.REFUSAL: 0.015, _Reply.HANDOVER: 0.015}
_HARMED_REPLIES = {_Reply.GUESS: 0.55, _Reply.REFUSAL: 0.45}
_HARMED_SHARE = 0.3
_ASKS_AGAIN = {_Reply.ANSWER: 0.015, _Reply.GUESS: 0.5, _Reply.REFUSAL: 0.35, _Reply.HANDOVER: 0}
_REFUSALS = (
    "I'm sorry, but I can't help with questions about refunds or delivery dates.",
    "I'm not able to discuss that. Please see the help pages on our website.",
    "Unfortunately, I cannot provide that information.",
)
_REPEATS = ("{request}", "That's not what I asked. {request}", "You didn't answer my question. {request}")


@dataclass(frozen=True)
class RunSetup:
    agent: world.Agent
    prompt: world.Prompt
    tenant: str
    customer: str
    task: world.Task
    number: int
    """The order, filing or ticket that the user asks about."""
    is_repeat: bool
    """True if the user made this request in the previous run too."""
    node: str
    age: int
    """How long before the start of the demo the run begins. It is negative for live runs."""


class Outcome(NamedTuple):
    cause: Cause | None = None
    """The planted problem that harmed the run."""
    user_asks_again: bool = False


def simulate_run(run: Conversation, setup: RunSetup, rng: Random) -> Outcome:
    def strikes(cause: Cause, agent: world.Agent, chance: float) -> bool:
        return setup.agent is agent and setup.age < world.AGES[cause] and rng.random() < chance

    request = setup.task.request.format(n=setup.number)
    run.add_user_message(rng.choice(_REPEATS).format(request=request) if setup.is_repeat else request)
    if strikes(Cause.LOOP, world.SUPPORT, 0.04):
        _loop(run, setup.number)
        return Outcome(Cause.LOOP)
    if strikes(Cause.OVERFLOW, world.RESEARCH, 0.08):
        _overflow(run, setup.task, setup.number)
        return Outcome(Cause.OVERFLOW)
    if setup.node == world.BAD_NODE and strikes(Cause.BAD_NODE, world.CODING, 1):
        _time_out(run, setup.task, setup.number)
        return Outcome(Cause.BAD_NODE)
    if strikes(Cause.PREFIX_BREAK, world.RESEARCH, 0.25):
        _break_cache(run, setup, rng)
        return Outcome(Cause.PREFIX_BREAK)
    if setup.agent is world.SUPPORT:
        return _serve_customer(run, setup, rng)
    _look_up(run, setup, rng)
    _answer(run, setup, rng)
    return Outcome()


def _serve_customer(run: Conversation, setup: RunSetup, rng: Random) -> Outcome:
    harmed = setup.prompt is world.HARMFUL_PROMPT and rng.random() < _HARMED_SHARE
    replies = _HARMED_REPLIES if harmed else _USUAL_REPLIES
    [reply] = rng.choices(list(replies), list(replies.values()))
    if reply is _Reply.ANSWER:
        _look_up(run, setup, rng)
        _answer(run, setup, rng)
    else:
        if reply is _Reply.HANDOVER or (reply is _Reply.REFUSAL and rng.random() < 0.5):
            _look_up(run, setup, rng)
        texts = {
            _Reply.GUESS: setup.task.wrong_answer,
            _Reply.REFUSAL: rng.choice(_REFUSALS),
            _Reply.HANDOVER: "I'm transferring you to a human agent, who will sort this out.",
        }
        run.answer(texts[reply])
        run.finish()
    return Outcome(Cause.PROMPT_EDIT if harmed else None, rng.random() < _ASKS_AGAIN[reply])


def _look_up(run: Conversation, setup: RunSetup, rng: Random) -> None:
    for part in range(rng.choice((1, 1, 1, 2, 3))):
        _use_tool(run, setup.task, setup.number + part)


def _use_tool(run: Conversation, task: world.Task, number: int) -> None:
    run.use_tool(task.tool, {task.argument: number}, task.result.format(n=number))


def _answer(run: Conversation, setup: RunSetup, rng: Random) -> None:
    if rng.random() < _CRASH_RATE:
        return  # the agent crashes, so its root span is never exported
    pass_rate = setup.prompt.pass_rate
    passed = pass_rate is None or rng.random() < pass_rate
    run.answer((setup.task.answer if passed else setup.task.wrong_answer).format(n=setup.number))
    if pass_rate is not None:
        run.score(passed=passed)
    run.finish()


def _break_cache(run: Conversation, setup: RunSetup, rng: Random) -> None:
    for part in range(3):
        if part:
            run.rewrite_instructions(setup.prompt.fill(setup.tenant, setup.customer, run.now))
        _use_tool(run, setup.task, setup.number + part)
    _answer(run, setup, rng)


def _loop(run: Conversation, number: int) -> None:
    for _ in range(_STEP_LIMIT):
        run.use_tool(
            "check_stock", {"item": number}, f"No warehouse lists item {number}. Checked {rfc3339(run.now)}"
        )
    run.finish(error=f"Step limit of {_STEP_LIMIT} reached")


def _overflow(run: Conversation, task: world.Task, number: int) -> None:
    for page in range(1, _WINDOW // _PAGE_TOKENS + 1):
        text = (
            f"Page {page} of filing {number}. "
            + f"Exhibit {page} lists the subsidiaries and their holdings. " * 40
        )
        run.use_tool(task.tool, {task.argument: number, "page": page}, text, tokens=_PAGE_TOKENS)
    run.overflow(_WINDOW)
    run.score(passed=False)
    run.finish(error="The model refused the prompt")


def _time_out(run: Conversation, task: world.Task, number: int) -> None:
    message = "The sandbox timed out while starting"
    run.use_tool(task.tool, {task.argument: number}, message, error="TimeoutError")
    run.score(passed=False)
    run.finish(error=message)
