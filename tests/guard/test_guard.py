"""The guard against a stand-in for the verdict route. tests/system/test_guard.py uses the real one."""

import asyncio
import gc
import json
import logging
import multiprocessing
import pickle
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import trustme
from opentelemetry import context, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from fleetlens_guard import Guard, RunStopped, _client, _watcher
from testkit.server import eventually


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        stand_in = self.server.stand_in
        stand_in.connections.add(self.client_address)
        self.close_connection = stand_in.hangs_up
        ids = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["trace_ids"]
        stand_in.tokens.add(self.headers["Authorization"])
        stand_in.asked.append(ids)
        stand_in.may_answer.wait()
        stop = {"reason": "loop", "span_ids": stand_in.span_ids}
        items = [{"trace_id": each, "stop": each in stand_in.to_stop, **stop} for each in ids]
        self.send_response(stand_in.status)
        self.send_header("Location", "/elsewhere")
        body = stand_in.body or json.dumps({"items": items}).encode()
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body)

    def log_message(self, *_):
        pass


class StandIn:
    def __init__(self):
        self.to_stop, self.asked, self.tokens, self.status, self.body = set(), [], set(), 200, None
        self.connections, self.hangs_up, self.span_ids = set(), False, None
        self.may_answer = threading.Event()
        self.may_answer.set()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self.server.stand_in = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()

    def await_requests(self, count=3):
        """After three more requests, the guard has read an answer that was made after this call."""
        enough = len(self.asked) + count
        eventually(lambda: len(self.asked) >= enough, every=0.005)

    def close(self):
        self.may_answer.set()
        self.server.shutdown()
        self.server.server_close()


@pytest.fixture
def fleetlens():
    stand_in = StandIn()
    yield stand_in
    stand_in.close()


@pytest.fixture
def provider():
    provider = TracerProvider()
    yield provider
    provider.shutdown()


@pytest.fixture
def tracer(provider):
    return provider.get_tracer("agent")


@pytest.fixture
def guard(fleetlens, provider):
    return Guard(fleetlens.url, "secret\n", interval=0.005, tracer_provider=provider)


def id_of(span):
    return trace.format_trace_id(span.get_span_context().trace_id)


def stop_of(guard):
    try:
        guard.check()
    except RunStopped as stop:
        return stop
    return None


def await_stop(guard):
    return eventually(lambda: stop_of(guard), every=0.005)


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


def test_a_check_raises_for_as_long_as_the_verdict_is_to_stop(fleetlens, guard, tracer):
    with tracer.start_as_current_span("run") as run:
        fleetlens.await_requests()
        assert stop_of(guard) is None
        fleetlens.to_stop.add(id_of(run))
        stop = await_stop(guard)
        with tracer.start_as_current_span("step"):
            assert stop_of(guard)
        fleetlens.to_stop.clear()
        fleetlens.await_requests()
        assert stop_of(guard) is None
    assert (stop.trace_id, stop.reason) == (id_of(run), "loop")
    assert str(pickle.loads(pickle.dumps(stop))) == f"Fleetlens stopped run {id_of(run)} (loop)"
    assert fleetlens.tokens == {"Bearer secret"}


def test_a_callback_replaces_the_exception_and_the_trace_shows_the_stop_once(fleetlens, provider, tracer):
    stops, exporter = [], InMemorySpanExporter()
    guard = Guard(fleetlens.url, on_stop=stops.append, interval=0.005, tracer_provider=provider)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    with tracer.start_as_current_span("run") as run:
        fleetlens.to_stop.add(id_of(run))
        eventually(lambda: guard.check() or len(stops) == 2, every=0.005)
    assert provider.force_flush()
    marker, root = exporter.get_finished_spans()
    assert (marker.name, marker.parent, root.name) == ("fleetlens.stop", run.get_span_context(), "run")


def test_a_loops_stop_reaches_only_the_work_beneath_its_span(fleetlens, guard, provider, tracer):
    exporter = InMemorySpanExporter()
    provider.add_span_processor(BatchSpanProcessor(exporter))
    with tracer.start_as_current_span("batch") as batch:
        for _ in range(2):
            with tracer.start_as_current_span("ticket") as ticket:
                assert stop_of(guard) is None
                fleetlens.span_ids = [trace.format_span_id(ticket.get_span_context().span_id)]
                fleetlens.to_stop.add(id_of(batch))
                await_stop(guard)
                with tracer.start_as_current_span("node"), tracer.start_as_current_span("step"):
                    assert stop_of(guard)
            assert stop_of(guard) is None
        fleetlens.span_ids = None
        await_stop(guard)
    provider.force_flush()
    assert [each.name for each in exporter.get_finished_spans()].count("fleetlens.stop") == 3


def test_only_the_right_one_of_several_threads_is_stopped(fleetlens, guard, tracer):
    all_open = threading.Barrier(4)

    def run(number):
        with tracer.start_as_current_span("run") as span:
            if number == 2:
                fleetlens.to_stop.add(id_of(span))
                await_stop(guard)
            all_open.wait()
            return bool(stop_of(guard))

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(run, range(4))) == [False, False, True, False]


def test_a_task_that_starts_its_own_trace_is_not_stopped_with_the_run_that_made_it(fleetlens, guard, tracer):
    async def task(parent):
        with tracer.start_as_current_span("task", parent):
            await asyncio.sleep(0)
            return bool(stop_of(guard))

    async def main():
        with tracer.start_as_current_span("run") as run:
            fleetlens.to_stop.add(id_of(run))
            await_stop(guard)
            return await asyncio.gather(task(None), task(context.Context()), task(None))

    assert asyncio.run(main()) == [True, False, True]


def test_a_check_outside_any_run_stops_nothing_and_warns_once(fleetlens, guard, tracer, caplog):
    only_run = tracer.start_span("run")
    fleetlens.to_stop.add(id_of(only_run))
    with trace.use_span(only_run):
        await_stop(guard)
    assert [stop_of(guard), stop_of(guard)] == [None, None]
    [warning] = warnings(caplog)
    assert "outside any span" in warning


def test_open_runs_are_asked_about_in_batches_and_ended_or_lost_ones_are_not(fleetlens, guard, tracer):
    runs = [tracer.start_span("run") for _ in range(1200)]
    fleetlens.await_requests(6)
    assert sorted(map(len, fleetlens.asked[-2:])) == [200, 1000]
    for run in runs[1:600]:
        run.end()
    del runs[600:]
    gc.collect()
    fleetlens.await_requests()
    assert fleetlens.asked[-1] == [id_of(runs[0])]


def test_memory_is_bounded(fleetlens, guard, tracer, monkeypatch):
    monkeypatch.setattr(_watcher, "_MAX_SPANS", 5)
    monkeypatch.setattr(_watcher, "_MAX_STOPS", 2)
    runs = [tracer.start_span("run") for _ in range(9)]
    fleetlens.to_stop.update(map(id_of, runs))
    fleetlens.await_requests()
    fleetlens.may_answer.clear()
    assert {each for ids in fleetlens.asked for each in ids} == set(map(id_of, runs[:5]))
    eventually(lambda: len(guard._watcher.stops) == 2, every=0.005)


def test_the_agent_goes_on_while_a_request_hangs(fleetlens, guard, provider, tracer, monkeypatch):
    monkeypatch.setattr(_client, "_TIMEOUT_SECONDS", None)
    fleetlens.may_answer.clear()
    with tracer.start_as_current_span("run"):
        eventually(lambda: fleetlens.asked, every=0.005)
        for _ in range(100):
            with tracer.start_as_current_span("step"):
                guard.check()
    provider.shutdown()
    assert len(fleetlens.asked) == 1


@pytest.mark.parametrize(
    ("status", "body", "said"),
    [
        (401, None, "token is missing or wrong"),
        (403, None, "verdict scope"),
        (302, None, "HTTP 302"),
        (503, None, "HTTP 503"),
        (200, b"<html>", "not a list of verdicts"),
        (200, b'{"items": [{"trace_id": "another", "stop": true, "reason": "loop"}]}', "not a list"),
    ],
)
def test_a_bad_answer_is_logged_once_and_the_guard_recovers(
    fleetlens, guard, tracer, caplog, status, body, said
):
    fleetlens.status, fleetlens.body = status, body
    with tracer.start_as_current_span("run") as run:
        fleetlens.to_stop.add(id_of(run))
        fleetlens.await_requests(4)
        assert stop_of(guard) is None
        fleetlens.status, fleetlens.body = 200, None
        await_stop(guard)
    [warning] = warnings(caplog)
    assert said in warning
    assert "secret" not in warning


def test_a_connection_is_reused_and_one_that_the_server_closed_is_no_outage(fleetlens, guard, tracer, caplog):
    with tracer.start_as_current_span("run"):
        fleetlens.await_requests()
        assert len(fleetlens.connections) == 1
        fleetlens.hangs_up = True
        fleetlens.await_requests(4)
    assert len(fleetlens.connections) > 1
    assert warnings(caplog) == []


def test_over_https_the_token_goes_only_to_a_trusted_server(fleetlens, provider, tracer, caplog, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    fleetlens.server.socket = tls.wrap_socket(fleetlens.server.socket, server_side=True)
    url = fleetlens.url.replace("http", "https")
    with tracer.start_as_current_span("run") as run, authority.cert_pem.tempfile() as trusted:
        fleetlens.to_stop.add(id_of(run))
        Guard(url, "doubting", interval=0.005, tracer_provider=provider).check()
        assert "CERTIFICATE_VERIFY_FAILED" in eventually(lambda: warnings(caplog), every=0.005)[0]
        monkeypatch.setenv("SSL_CERT_FILE", trusted)
        await_stop(Guard(url, "trusting", interval=0.005, tracer_provider=provider))
    assert fleetlens.tokens == {"Bearer trusting"}


def test_the_guards_requests_are_hidden_from_instrumentation(fleetlens, guard, tracer, monkeypatch):
    seen, ask = [], _client.Client.stops

    def spy(*arguments):
        seen.append((context.get_value(context._SUPPRESS_INSTRUMENTATION_KEY), trace.get_current_span()))
        return ask(*arguments)

    monkeypatch.setattr(_client.Client, "stops", spy)
    with tracer.start_as_current_span("run"):
        fleetlens.await_requests()
    assert seen[0] == (True, trace.INVALID_SPAN)


def test_a_forked_child_is_guarded_too(fleetlens, guard, tracer):
    with tracer.start_as_current_span("run") as run:
        fleetlens.await_requests()
        child = multiprocessing.get_context("fork").Process(target=await_stop, args=(guard,), daemon=True)
        child.start()
        fleetlens.to_stop.add(id_of(run))
        child.join()
    assert (child.exitcode, len(fleetlens.connections)) == (0, 2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"url": "fleetlens:8420"}, "url must"),
        ({"url": "http://me:secret@fleetlens"}, "url must"),
        ({"token": "two\nlines"}, "token must"),
        ({"interval": 0}, "interval must"),
        ({"tracer_provider": trace.NoOpTracerProvider()}, "TracerProvider"),
    ],
)
def test_a_mistake_in_the_set_up_is_refused_at_once(fleetlens, provider, arguments, said):
    with pytest.raises(ValueError, match=said):
        Guard(**{"url": fleetlens.url, "tracer_provider": provider, **arguments})
