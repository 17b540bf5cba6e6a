import time
from collections import defaultdict
from contextlib import closing
from datetime import UTC, datetime
from random import Random

import pytest
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fleetlens.demo.fleet import Fleet
from fleetlens.demo.progress import Progress
from fleetlens.demo.world import Cause
from fleetlens_core.clock import MINUTE
from testkit.api import every_item
from testkit.server import Server, eventually
from testkit.traces import START


@pytest.fixture(scope="module")
def played():
    """The spans of a quarter of an hour in which every problem is present, and the runs that were harmed."""
    exporter = InMemorySpanExporter()
    with closing(Fleet(exporter, START - 15 * MINUTE, START, Random(1))) as fleet:
        harmed = fleet.run_until(START)
    return exporter.get_finished_spans(), harmed


def test_only_the_agent_with_the_bad_prompt_has_neither_tags_nor_scores(played):
    spans, _ = played
    tagged = {
        span.attributes["gen_ai.agent.name"] for span in spans if "gen_ai.prompt.version" in span.attributes
    }
    scored = {span.attributes["gen_ai.agent.name"] for span in spans if span.events}
    assert (tagged, scored) == ({"coding"}, {"coding", "research"})


def test_each_planted_cause_lists_runs_of_its_own_agent(played):
    spans, harmed = played
    agent_of = {f"{span.context.trace_id:032x}": span.attributes["gen_ai.agent.name"] for span in spans}
    agents = defaultdict(set)
    for cause, trace_id in harmed:
        if trace_id in agent_of:
            agents[cause].add(agent_of[trace_id])
    assert agents == {
        Cause.PROMPT_EDIT: {"support"},
        Cause.LOOP: {"support"},
        Cause.OVERFLOW: {"research"},
        Cause.BAD_NODE: {"coding"},
        Cause.PREFIX_BREAK: {"research"},
    }


@pytest.mark.system
def test_a_later_demo_on_the_same_data_goes_on_from_where_the_last_one_stopped(tmp_path):
    server = Server(tmp_path, command="demo")
    server.data_dir.mkdir()
    progress = Progress(server.data_dir)
    progress.write(time.time_ns() - 3 * MINUTE)
    began = datetime.now(UTC)
    with server:
        eventually(
            lambda: server.api.get("/api/v1/runs", params={"since": began.isoformat()}).json()["items"]
        )
        # Three minutes have about 80 runs, and the whole history has 5,000.
        assert 20 < len(every_item(server.api, "/api/v1/runs", limit=1000)) < 500
        assert progress.read() > began.timestamp() * 1e9
