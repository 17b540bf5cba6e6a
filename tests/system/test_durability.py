"""No acknowledged span is lost and none is counted twice, whatever happens to the process, store or disk."""

import errno
import json
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx
import pytest

from fleetlens.runtime.runner import Runner
from fleetlens_analytics.tracker.job import Tracker
from fleetlens_collector.service import Collector
from fleetlens_core.clock import WallClock
from testkit.server import Server, eventually
from testkit.traces import Trace

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

CALLS, TOKENS = 7, 100
SPANS = CALLS + 1
EXPORT = "/opentelemetry.proto.collector.trace.v1.TraceService/Export"
STORED = "SELECT TraceId, count() FROM otel_traces GROUP BY TraceId"
QUERY_DATA_DIR = """
import json, sys
from fleetlens_core.clock import WallClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
print(json.dumps(Store(Settings(data_dir=sys.argv[1]), WallClock()).rows(sys.argv[2])))
"""


class Load:
    """Four senders, at most 160 requests a second. A request is repeated until it is acknowledged and
    never after, so a lost one stays lost. One that was spooled but not answered arrives twice."""

    def __init__(self, grpc_url, http_url):
        self.acknowledged = []
        self.answers = []
        self._urls = grpc_url.removeprefix("http://"), http_url
        self._stopping = threading.Event()
        self._give_up_at = float("inf")
        self._pool = ThreadPoolExecutor(4)

    def __enter__(self):
        self._senders = [self._pool.submit(self._send, seed) for seed in range(4)]
        return self

    def __exit__(self, failure, *_):
        self._give_up_at = time.monotonic() + (0 if failure else 120)
        self._stopping.set()
        self._pool.shutdown()
        if not failure:
            for sender in self._senders:
                sender.result()
            print(f"{SPANS * len(self.acknowledged)} spans acknowledged; answers: {Counter(self.answers)}")

    def wait_for_more(self, traces=20):
        goal = len(self.acknowledged) + traces
        eventually(lambda: len(self.acknowledged) >= goal)

    def _send(self, seed):
        rng = random.Random(seed)
        with self._over_grpc() if seed % 2 else self._over_http() as export:
            while not self._stopping.is_set():
                trace = Trace(at=time.time_ns(), rng=rng)
                for _ in range(CALLS):
                    trace.llm(TOKENS, seconds=0.001, text=rng.randbytes(100).hex())
                spans = trace.root().spans
                for half in (spans[:4], spans[4:]):
                    answer = None
                    while answer not in (200, "OK"):
                        assert time.monotonic() < self._give_up_at, f"still answered with {answer}"
                        time.sleep(0.025)
                        self.answers.append(answer := export(trace.request(half).SerializeToString()))
                self.acknowledged.append(trace.id)

    @contextmanager
    def _over_http(self):
        def export(body):
            try:
                return client.post("/v1/traces", content=body).status_code
            except httpx.TransportError:
                return "no connection"

        headers = {"content-type": "application/x-protobuf"}
        with httpx.Client(base_url=self._urls[1], headers=headers, timeout=60, trust_env=False) as client:
            yield export

    @contextmanager
    def _over_grpc(self):
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 100)]
        with grpc.insecure_channel(self._urls[0], options) as channel:
            yield lambda body: channel.unary_unary(EXPORT).future(body, timeout=60).code().name


def listed_runs(server):
    runs, page = [], {"next": None}
    while not runs or page["next"]:
        query = {"limit": 1000, **({"cursor": page["next"]} if page["next"] else {})}
        page = server.api.get("/api/v1/runs", params=query).raise_for_status().json()
        if not page["items"]:
            break
        runs += [(run["trace_id"], run["spans"], run["input_tokens"]) for run in page["items"]]
    return sorted(runs)


def whole_runs(load):
    return sorted((trace, SPANS, CALLS * TOKENS) for trace in load.acknowledged)


def assert_everything_once(server, load):
    eventually(lambda: listed_runs(server) == whole_runs(load), seconds=180, every=2)
    assert server.stop() == 0
    assert list(server.data_dir.glob("spool/*")) == []
    stored = subprocess.check_output([sys.executable, "-c", QUERY_DATA_DIR, server.data_dir, STORED])
    assert dict(json.loads(stored)) == dict.fromkeys(load.acknowledged, SPANS)


def test_twenty_kills_at_random_moments_under_load(tmp_path):
    rng = random.Random(20)
    with Server(tmp_path, {"sampling": {"settle": "1s"}}) as server:
        with Load(server.grpc_url, server.http_url) as load:
            for _ in range(20):
                time.sleep(rng.uniform(0, 4))
                server.kill()
                server.start()
            load.wait_for_more()
        assert {"no connection", "UNAVAILABLE"} <= set(load.answers)
        assert_everything_once(server, load)


def test_a_two_minute_store_outage_that_begins_in_the_middle_of_a_batch(open_store):
    """The embedded engine cannot be stopped, so its tables are taken away: the one written last, first."""
    settings, store = open_store(WallClock(), otlp_grpc_port=0, otlp_http_port=0)
    collector = Collector(settings, store)
    collector.start()
    runners = [Runner(job) for job in (collector.job, Tracker(settings, store))]
    tables = ("batches", "hot_spans", "steps", "summaries")
    try:
        for runner in runners:
            runner.start()
        with Load(f"127.0.0.1:{collector.grpc_port}", f"http://127.0.0.1:{collector.http_port}") as load:
            load.wait_for_more(100)
            for table in tables:
                store.command(f"RENAME TABLE {table} TO {table}_away")
                time.sleep(3)
            time.sleep(120)
            assert store.scalar("SELECT count() FROM hot_spans_away") < SPANS * len(load.acknowledged) / 2
            for table in reversed(tables):
                store.command(f"RENAME TABLE {table}_away TO {table}")
            load.wait_for_more()
        assert set(load.answers) == {200, "OK"}
        runs = "SELECT trace_id, spans, input_tokens FROM runs ORDER BY trace_id"
        eventually(lambda: store.rows(runs) == whole_runs(load), seconds=180, every=2)
        assert dict(store.rows(STORED)) == dict.fromkeys(load.acknowledged, SPANS)
    finally:
        for runner in runners:
            runner.stop()
            runner.join(time.monotonic() + 60)
        collector.close()


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    try:
        subprocess.run(
            ["mount", "-t", "tmpfs", "-o", "size=128m", "tmpfs", disk], check=True, capture_output=True
        )
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"a tmpfs cannot be mounted here: {getattr(error, 'stderr', error)}")
    yield disk
    subprocess.run(["umount", disk], check=True)


def fill(path):
    with path.open("ab", buffering=0) as ballast:
        try:
            while ballast.write(bytes(2**20)):
                pass
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise


def test_a_disk_that_fills_under_the_spool_and_the_embedded_store(tmp_path, small_disk):
    ballast = small_disk / "ballast"
    with Server(tmp_path, {"data_dir": small_disk / "data", "sampling": {"settle": "1s"}}) as server:
        with Load(server.grpc_url, server.http_url) as load:
            for _ in range(3):
                load.wait_for_more(150)
                for _ in range(20):  # the store frees a little now and then
                    fill(ballast)
                    time.sleep(0.5)
                assert server.api.get("/readyz").status_code == 503
                ballast.unlink()
            load.wait_for_more()
        assert set(load.answers) == {200, 503, "OK", "UNAVAILABLE"}
        assert_everything_once(server, load)
