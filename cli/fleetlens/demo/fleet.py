"""Starts sessions at random times and exports their spans: first hours of history, then in real time."""

import heapq
import itertools
from collections.abc import Iterator
from random import Random
from typing import NamedTuple

from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, Tracer
from opentelemetry.util.types import AttributeValue

from fleetlens.demo import world
from fleetlens.demo.conversation import Conversation
from fleetlens.demo.scenarios import RunSetup, simulate_run
from fleetlens_core.clock import MINUTE, SECOND

_MAX_QUEUED_SPANS = 8192
_MAX_RUNS_PER_SESSION = 3
_SECOND_REQUEST_SHARE = 0.25


class HarmedRun(NamedTuple):
    cause: world.Cause
    trace_id: str


class _SeededIds(IdGenerator):
    """Makes a seed decide the ids too, and with them which traces are sampled."""

    def __init__(self, rng: Random) -> None:
        self._rng = rng

    def generate_span_id(self) -> int:
        return self._rng.randrange(1, 2**64)

    def generate_trace_id(self) -> int:
        return self._rng.randrange(1, 2**128)


class Fleet:
    """Its first session begins at `since`. The planted problems begin their `world.AGES` before `start`."""

    def __init__(self, exporter: SpanExporter, since: int, start: int, rng: Random) -> None:
        self._start, self._rng = start, rng
        self._next_session = since
        self._ending: list[tuple[int, int, Span]] = []
        self._order = itertools.count()
        self._processor = BatchSpanProcessor(
            exporter, max_queue_size=_MAX_QUEUED_SPANS, schedule_delay_millis=1000
        )
        self._tracers = {node: self._tracer(node, region) for node, region in world.NODES.items()}

    def run_until(self, instant: int) -> list[HarmedRun]:
        """Export every span that has ended by `instant`. Return the new runs that a planted problem harms.

        Advance by a few minutes at most in one call, or the exporter's queue overflows.
        """
        harmed: list[HarmedRun] = []
        while self._next_session <= instant:
            harmed += self._session(self._next_session)
            self._next_session += int(self._rng.expovariate(world.SESSIONS_PER_MINUTE) * MINUTE)
        while self._ending and self._ending[0][0] <= instant:
            end, _, span = heapq.heappop(self._ending)
            span.end(end)
        self._processor.force_flush()
        return harmed

    def close(self) -> None:
        self._processor.shutdown()  # type: ignore[no-untyped-call]

    def _tracer(self, node: str, region: str) -> Tracer:
        attributes = {
            "service.name": "agent-worker",
            "service.version": "2.7.0",
            "deployment.environment.name": "production",
            "cloud.region": region,
            "k8s.node.name": node,
        }
        provider = TracerProvider(
            ALWAYS_ON, Resource(attributes), shutdown_on_exit=False, id_generator=_SeededIds(self._rng)
        )
        provider.add_span_processor(self._processor)
        return provider.get_tracer("fleetlens.demo")

    def _end_at(self, span: Span, instant: int) -> None:
        heapq.heappush(self._ending, (instant, next(self._order), span))

    def _session(self, at: int) -> Iterator[HarmedRun]:
        rng = self._rng
        [agent] = rng.choices(world.AGENTS, [agent.share for agent in world.AGENTS])
        prompt, rollout = agent.prompt, agent.rollout
        if rollout and self._start - at < rollout.age and rng.random() < rollout.share:
            prompt = rollout.prompt
        tenant = rng.choice(world.TENANTS)
        customer = " ".join(rng.choice(names) for names in world.CUSTOMERS)
        session: dict[str, AttributeValue] = {
            "gen_ai.conversation.id": rng.randbytes(8).hex(),
            "tenant.id": tenant,
        }
        if prompt.version:
            session["gen_ai.prompt.version"] = prompt.version
        is_repeat = False
        for turn in range(_MAX_RUNS_PER_SESSION):
            if not is_repeat:
                task, number = rng.choice(agent.tasks), rng.randint(1000, 9999)
            node = rng.choice(list(world.NODES))
            attributes = session | {"task.category": task.category}
            instructions = prompt.fill(tenant, customer, at)
            run = Conversation(self._tracers[node], self._end_at, rng, agent, instructions, at, attributes)
            setup = RunSetup(agent, prompt, tenant, customer, task, number, is_repeat, node, self._start - at)
            cause, is_repeat = simulate_run(run, setup, rng)
            if cause:
                yield HarmedRun(cause, run.trace_id)
            if not (is_repeat or (turn == 0 and rng.random() < _SECOND_REQUEST_SHARE)):
                return
            at = run.now + rng.randint(5, 30) * SECOND
