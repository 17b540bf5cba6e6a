"""Starts sessions at random times and exports their spans: first hours of history, then in real time."""

import heapq
import itertools
from random import Random

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from opentelemetry.trace import Span, Tracer
from opentelemetry.util.types import AttributeValue

from fleetlens.demo import world
from fleetlens.demo.conversation import Conversation
from fleetlens.demo.scenarios import RunSetup, simulate_run
from fleetlens_core.clock import MINUTE, SECOND

_MAX_QUEUED_SPANS = 8192


class Fleet:
    def __init__(self, otlp_url: str, start: int, rng: Random) -> None:
        self._start, self._rng = start, rng
        self._next_session = start - world.HISTORY
        self._ending: list[tuple[int, int, Span]] = []
        self._order = itertools.count()
        exporter = OTLPSpanExporter(f"{otlp_url}/v1/traces", timeout=60)
        self._processor = BatchSpanProcessor(
            exporter, max_queue_size=_MAX_QUEUED_SPANS, schedule_delay_millis=1000
        )
        self._tracers = {node: self._tracer(node, region) for node, region in world.NODES.items()}

    def run_until(self, instant: int) -> None:
        """Export every span that has ended by `instant`.

        Advance by a few minutes at most in one call, or the exporter's queue overflows.
        """
        while self._next_session <= instant:
            self._session(self._next_session)
            self._next_session += int(self._rng.expovariate(world.SESSIONS_PER_MINUTE) * MINUTE)
        while self._ending and self._ending[0][0] <= instant:
            end, _, span = heapq.heappop(self._ending)
            span.end(end)
        self._processor.force_flush()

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
        provider = TracerProvider(ALWAYS_ON, Resource(attributes), shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return provider.get_tracer("fleetlens.demo")

    def _end_at(self, span: Span, instant: int) -> None:
        heapq.heappush(self._ending, (instant, next(self._order), span))

    def _session(self, at: int) -> None:
        rng = self._rng
        [agent] = rng.choices(world.AGENTS, [agent.share for agent in world.AGENTS])
        rolled_out = self._start - at < world.ROLLOUT_AGE and rng.random() < world.ROLLOUT_SHARE
        version = world.NEW_PROMPT if rolled_out else world.OLD_PROMPT
        session: dict[str, AttributeValue] = {
            "gen_ai.conversation.id": rng.randbytes(8).hex(),
            "gen_ai.prompt.version": version,
            "tenant.id": rng.choice(world.TENANTS),
        }
        for _ in range(rng.choice((1, 1, 1, 2))):
            setup = RunSetup(
                agent, rng.choice(agent.tasks), rng.choice(list(world.NODES)), version, self._start - at
            )
            attributes = session | {"task.category": setup.task.category}
            run = Conversation(self._tracers[setup.node], self._end_at, rng, agent, at, attributes)
            simulate_run(run, setup, rng)
            at = run.now + rng.randint(5, 30) * SECOND
