"""What happens in each simulated run: normal work, a loop, a context overflow or a timeout."""

from dataclasses import dataclass
from random import Random

from fleetlens.demo import world
from fleetlens.demo.conversation import Conversation
from fleetlens_core.clock import rfc3339

_CRASH_RATE = 0.004
_WINDOW = 128_000
_PAGE_TOKENS = 21_000
_STEP_LIMIT = 12


@dataclass(frozen=True)
class RunSetup:
    agent: world.Agent
    task: world.Task
    node: str
    prompt_version: str
    age: int
    """How long before the start of the demo the run begins. It is negative for live runs."""


def simulate_run(run: Conversation, setup: RunSetup, rng: Random) -> None:
    number = rng.randint(1000, 9999)
    run.add_user_message(setup.task.request.format(n=number))
    if setup.agent is world.SUPPORT and setup.age < world.LOOP_AGE and rng.random() < 0.04:
        _loop(run, number)
    elif setup.agent is world.RESEARCH and setup.age < world.OVERFLOW_AGE and rng.random() < 0.08:
        _overflow(run, setup.task, number)
    elif setup.agent is world.CODING and setup.age < world.BAD_NODE_AGE and setup.node == world.BAD_NODE:
        _time_out(run, setup.task, number)
    else:
        _work(run, setup, number, rng)


def _work(run: Conversation, setup: RunSetup, number: int, rng: Random) -> None:
    task = setup.task
    breaks_cache = (
        setup.agent is world.RESEARCH and setup.age < world.PREFIX_BREAK_AGE and rng.random() < 0.25
    )
    for part in range(3 if breaks_cache else rng.choice((1, 1, 1, 2, 3))):
        if breaks_cache and part:
            run.rewrite_instructions(f"The time is {rfc3339(run.now)}. {setup.agent.instructions}")
        run.use_tool(task.tool, {task.argument: number + part}, task.result.format(n=number + part))
    if rng.random() < _CRASH_RATE:
        return  # the agent crashes, so its root span is never exported
    harm = world.ROLLOUT_HARM if setup.prompt_version == world.NEW_PROMPT else 0
    passed = rng.random() < task.pass_rate - harm
    run.answer((task.answer if passed else task.wrong_answer).format(n=number))
    run.finish(passed=passed)


def _loop(run: Conversation, number: int) -> None:
    for _ in range(_STEP_LIMIT):
        run.use_tool(
            "check_stock", {"item": number}, f"No warehouse lists item {number}. Checked {rfc3339(run.now)}"
        )
    run.finish(passed=False, error=f"Step limit of {_STEP_LIMIT} reached")


def _overflow(run: Conversation, task: world.Task, number: int) -> None:
    for page in range(1, _WINDOW // _PAGE_TOKENS + 1):
        text = (
            f"Page {page} of filing {number}. "
            + f"Exhibit {page} lists the subsidiaries and their holdings. " * 40
        )
        run.use_tool(task.tool, {task.argument: number, "page": page}, text, tokens=_PAGE_TOKENS)
    run.overflow(_WINDOW)
    run.finish(passed=False, error="The model refused the prompt")


def _time_out(run: Conversation, task: world.Task, number: int) -> None:
    message = "The sandbox timed out while starting"
    run.use_tool(task.tool, {task.argument: number}, message, error="TimeoutError")
    run.finish(passed=False, error=message)
