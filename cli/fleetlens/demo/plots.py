"""How each run goes."""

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
class Scene:
    agent: world.Agent
    task: world.Task
    node: str
    prompt_version: str
    age: int
    """How long before the demo's start the run begins; negative once it is live."""


def play(run: Conversation, scene: Scene, rng: Random) -> None:
    number = rng.randint(1000, 9999)
    run.hear(scene.task.request.format(n=number))
    if scene.agent is world.SUPPORT and scene.age < world.LOOP_AGE and rng.random() < 0.04:
        _loop(run, number)
    elif scene.agent is world.RESEARCH and scene.age < world.OVERFLOW_AGE and rng.random() < 0.08:
        _overflow(run, scene.task, number)
    elif scene.agent is world.CODING and scene.age < world.BAD_NODE_AGE and scene.node == world.BAD_NODE:
        _time_out(run, scene.task, number)
    else:
        _work(run, scene, number, rng)


def _work(run: Conversation, scene: Scene, number: int, rng: Random) -> None:
    task = scene.task
    stamped = scene.agent is world.RESEARCH and scene.age < world.PREFIX_BREAK_AGE and rng.random() < 0.25
    for part in range(3 if stamped else rng.choice((1, 1, 1, 2, 3))):
        if stamped and part:
            run.rewrite_instructions(f"The time is {rfc3339(run.now)}. {scene.agent.instructions}")
        run.use_tool(task.tool, {task.argument: number + part}, task.result.format(n=number + part))
    if rng.random() < _CRASH_RATE:
        return  # the process dies, and the root span with it
    harm = world.ROLLOUT_HARM if scene.prompt_version == world.NEW_PROMPT else 0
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
