"""A real `serve` with damaged files and with a broken job."""

import os
import re
import sys
import time

import pytest

from testkit.server import Server, eventually
from testkit.traces import Trace
from tests.support.damage import empty, flip_bits
from tests.support.incidents import looping
from tests.support.receiver import Receiver

pytestmark = pytest.mark.system

# Python runs this at start-up. The incidents job then panics, as Polars can, while the flag exists.
PANICS = """
import os, polars
from fleetlens_analytics.incidents.job import Incidents
tick = Incidents.tick
def tick_or_panic(self):
    if os.path.exists(os.environ["PANIC_FLAG"]):
        raise polars.exceptions.PanicException("index out of bounds")
    return tick(self)
Incidents.tick = tick_or_panic
"""


def settings(receiver, **more):
    return {
        "sampling": {"settle": "1s"},
        "alerts": {"destinations": [{"type": "webhook", "url": receiver.url}]},
        **more,
    }


def alerts(receiver, kind):
    return [each.json for each in receiver.accepted if each.json["data"]["kind"] == kind]


def parts(server, table):
    engine = server.data_dir / "clickhouse"
    (definition,) = engine.glob(f"store/*/*/{table}.sql")
    uuid = re.search(r"UUID '([^']+)'", definition.read_text())[1]
    return [path.parent for path in (engine / "store" / uuid[:3] / uuid).glob("*_*/checksums.txt")]


@pytest.mark.parametrize(
    ("table", "how"), [("summaries", flip_bits), ("summaries", empty), ("batches", flip_bits)]
)
def test_after_damage_runs_come_back_loops_still_alert_and_everyone_is_told(tmp_path, table, how):
    traces = [Trace(at=time.time_ns()).llm().root() for _ in range(20)]
    with Receiver() as receiver, Server(tmp_path, settings(receiver)) as server:
        for trace in traces:
            server.send(trace)
        for trace in traces:
            server.run(trace, state="complete")
        assert server.stop() == 0
        assert parts(server, table)
        for part in parts(server, table):
            how(part)

        server.start()
        server.send(looping(time.time_ns()))
        eventually(lambda: alerts(receiver, "loop"))
        for trace in traces:
            server.run(trace, state="complete", spans=2)

        (alert,) = eventually(lambda: alerts(receiver, "data_damaged"))
        assert f"The table {table} had" in alert["data"]["summary"]
        assert "Stored data was damaged" in server.api.get("/").text
        assert "Stored data was damaged" in server.log
        assert re.search(f'fleetlens_damaged_files{{place="{table}"}} [1-9]', server.api.get("/metrics").text)
        assert server.api.get("/readyz").status_code == 200
        assert not alerts(receiver, "pipeline_fault")


def test_a_panicking_job_fails_the_probe_stops_the_heartbeat_and_alerts(tmp_path):
    flag = tmp_path / "panic"
    (tmp_path / "sitecustomize.py").write_text(PANICS)
    path = os.pathsep.join([str(tmp_path), *sys.path])
    env = {"PYTHONPATH": path, "PANIC_FLAG": str(flag)}
    with Receiver() as receiver, Receiver() as monitor:
        health = {"stalled_after": "6s", "heartbeat_url": monitor.url, "heartbeat_every": "1s"}
        with Server(tmp_path, settings(receiver, health=health), env=env) as server:
            eventually(lambda: monitor.requests)
            flag.touch()

            (alert,) = eventually(lambda: alerts(receiver, "pipeline_fault"))
            heartbeats = len(monitor.requests)
            assert alert["data"]["severity"] == "critical"
            assert "The incidents job has been failing" in alert["data"]["summary"]
            assert "The incidents job has been failing" in server.api.get("/").text
            assert server.api.get("/readyz").status_code == 503
            assert 'fleetlens_heartbeats_total{result="withheld"}' in server.api.get("/metrics").text

            flag.unlink()
            eventually(lambda: alerts(receiver, "pipeline_fault")[-1]["type"] == "incident.resolved")
            assert server.api.get("/readyz").status_code == 200
            assert len(monitor.requests) > heartbeats
