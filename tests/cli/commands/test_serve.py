import json
import signal
import socket

import pytest

from testkit.server import FREE_PORTS, Server, eventually
from testkit.traces import Trace

QUICK = {"settle": "1s", "baseline_rate": 0, "first_runs": 0}


@pytest.fixture
def start_error(run_command, tmp_path):
    """Run a `serve` that must refuse to start, and return its error message."""

    def run(*arguments, **environment):
        done = run_command("serve", "--data-dir", tmp_path / "data", *FREE_PORTS, *arguments, **environment)
        assert done.returncode == 2
        assert len(done.stderr) < 700
        return done.stderr

    return run


def test_a_taken_port_is_named_with_its_flag(start_error):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = start_error("--port", port)
    assert str(port) in message
    assert "--port" in message


def test_an_unreachable_clickhouse_is_named_without_its_password(start_error, closed_port):
    url = f"http://127.0.0.1:{closed_port}"
    message = start_error(FLEETLENS_CLICKHOUSE__URL=url, FLEETLENS_CLICKHOUSE__PASSWORD="hunter2")
    assert f"Cannot reach ClickHouse at {url}" in message
    assert "hunter2" not in message


def test_a_bad_setting_is_named(start_error):
    assert "sampling.settle" in start_error(FLEETLENS_SAMPLING__SETTLE="soon")


def test_separate_roles_need_a_server(start_error):
    assert "clickhouse.url" in start_error("--role", "api")


def test_another_address_needs_tokens_or_a_flag(start_error):
    assert "--allow-anonymous" in start_error("--host", "0.0.0.0")


def test_a_collector_is_ready_and_acknowledges_while_clickhouse_is_down(tmp_path, closed_port):
    settings = {"clickhouse": {"url": f"http://127.0.0.1:{closed_port}"}, "spool": {"drain_timeout": "200ms"}}
    with Server(tmp_path, settings, arguments=["--role", "collector"]) as server:
        server.send(Trace().llm().root())
        assert server.api.get("/readyz").status_code == 200
        assert server.stop() == 0
        assert "The spool is not empty" in server.log


def test_serve_says_how_to_connect_locks_its_data_and_loads_the_spool_on_ctrl_c(tmp_path, start_error):
    with Server(tmp_path) as server:
        assert f"OTEL_EXPORTER_OTLP_ENDPOINT={server.http_url}\n" in server.log
        assert "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf" in server.log
        assert "_created" not in server.api.get("/metrics").raise_for_status().text
        assert "in use by another Fleetlens process" in start_error()

        trace = Trace().llm().root()
        server.send(trace)
        server.run(trace, spans=2)

        server.send(Trace().llm().root())
        assert server.stop(signal.SIGINT) == 0
        assert list(server.data_dir.glob("spool/*")) == []
        assert "Traceback" not in server.log


@pytest.mark.system
def test_changed_sampling_rules_apply_without_a_restart(tmp_path):
    with Server(tmp_path, {"sampling": QUICK}) as server:
        before, after = Trace().llm().root(), Trace().llm().root()
        server.send(before)
        server.run(before, kept=False)
        server.config.write_text(
            json.dumps({"sampling": {**QUICK, "rules": [{"name": "all", "action": "keep"}]}})
        )
        eventually(lambda: "Reloaded" in server.log)
        server.send(after)
        server.run(after, kept=True, keep_reason="rule")
