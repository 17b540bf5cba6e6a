import pickle
import socket
import subprocess
import sys
from contextlib import closing

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fleetlens_collector.service import Collector
from fleetlens_core.clock import WallClock
from fleetlens_core.errors import FleetlensError
from fleetlens_core.metrics import exposition
from fleetlens_core.settings import Settings
from testkit.server import eventually
from testkit.traces import Trace

PARENT = """
import pickle, sys
from fleetlens_collector.receiving_process import ReceivingProcess
print(ReceivingProcess(pickle.load(sys.stdin.buffer)).start().http, flush=True)
sys.stdin.read()
"""


def post(port, body):
    url, headers = f"http://127.0.0.1:{port}/v1/traces", {"content-type": "application/x-protobuf"}
    try:
        return httpx.post(url, content=body, headers=headers, trust_env=False, timeout=30).status_code
    except httpx.TransportError:
        return None


def two_spans():
    return Trace().llm().root().request().SerializeToString()


def child_of(pid=None):
    (child,) = (each for each in psutil.Process(pid).children() if "receiving_process" in str(each.cmdline()))
    return child


def served(name, **labels):
    samples = (s for family in text_string_to_metric_families(exposition().decode()) for s in family.samples)
    (value,) = (each.value for each in samples if (each.name, each.labels) == (name, labels))
    return value


def test_a_killed_receiving_process_is_replaced_and_nothing_acknowledged_is_lost(
    open_store, tmp_path, caplog
):
    settings, store = open_store(WallClock(), otlp_grpc_port=0, otlp_http_port=0)
    spooled = served("fleetlens_spans_total", stage="spooled")
    with closing(Collector(settings.model_copy(update={"data_dir": tmp_path}), store)) as collector:
        collector.start()
        assert (post(collector.http_port, two_spans()), post(collector.http_port, b"junk")) == (200, 400)
        assert served("fleetlens_spans_total", stage="spooled") == spooled + 2
        assert served("fleetlens_spool_bytes", state="waiting") > 0 < collector.spool_age()
        eventually(lambda: "Refused an OTLP request" in caplog.text, every=0.02)
        assert not any("polars" in each.path or "arrow" in each.path for each in child_of().memory_maps())

        child_of().kill()
        eventually(lambda: post(collector.http_port, two_spans()) == 200, every=0.05)
        assert collector.ready()
        assert "The receiving process was killed" in caplog.text

        last = child_of()
        collector.stop()
        assert not collector.ready()
        assert post(collector.http_port, two_spans()) is None
        while collector.job.tick():
            pass
        assert served("fleetlens_spool_bytes", state="waiting") == 0
    assert store.scalar("SELECT count() FROM hot_spans") == 4
    assert not last.is_running()


def test_the_receiving_process_ends_when_its_parent_is_killed(tmp_path, open_receivers):
    settings = Settings(data_dir=tmp_path, otlp_grpc_port=0, otlp_http_port=0)
    with subprocess.Popen(
        [sys.executable, "-c", PARENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        pickle.dump(settings, parent.stdin)
        parent.stdin.flush()
        port = int(parent.stdout.readline())
        assert post(port, two_spans()) == 200
        parent.kill()
    eventually(lambda: post(port, b"") is None, every=0.05)
    assert [record.items for record in open_receivers(otlp_http_port=port).spooled()] == [2]


def test_a_failure_to_start_reaches_the_parent_with_its_remedy(open_receivers):
    with (
        socket.create_server(("127.0.0.1", 0)) as owner,
        pytest.raises(FleetlensError, match=r"in use .*--otlp-http-port"),
    ):
        open_receivers(in_process=False, otlp_http_port=owner.getsockname()[1])
