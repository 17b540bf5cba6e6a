import json
import signal
import socket

import pytest

from testkit.server import FREE_PORTS, Server, eventually, fleetlens
from testkit.traces import Trace

QUICK = {"settle": "1s", "baseline_rate": 0, "first_runs": 0}


def refusal(tmp_path, *arguments, **env):
    done = fleetlens("serve", "--data-dir", tmp_path / "data", *FREE_PORTS, *arguments, env=env)
    assert done.returncode == 2
    assert "Traceback" not in done.stderr
    assert len(done.stderr) < 700
    return done.stderr


@pytest.fixture
def closed_port():
    """Ours, and refusing connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_a_taken_port_is_named_with_its_flag(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal(tmp_path, "--port", port)
    assert str(port) in message
    assert "--port" in message


def test_an_unreachable_clickhouse_is_named_without_its_password(tmp_path, closed_port):
    url = f"http://127.0.0.1:{closed_port}"
    message = refusal(tmp_path, FLEETLENS_CLICKHOUSE__URL=url, FLEETLENS_CLICKHOUSE__PASSWORD="hunter2")
    assert f"Cannot reach ClickHouse at {url}" in message
    assert "hunter2" not in message


def test_a_bad_setting_is_named(tmp_path):
    assert "sampling.settle" in refusal(tmp_path, FLEETLENS_SAMPLING__SETTLE="soon")


def test_separate_roles_need_a_server(tmp_path):
    assert "clickhouse.url" in refusal(tmp_path, "--role", "api")


def test_another_address_needs_tokens_or_a_flag(tmp_path):
    assert "--allow-anonymous" in refusal(tmp_path, "--host", "0.0.0.0")


def test_a_collector_is_ready_and_acknowledges_while_clickhouse_is_down(tmp_path, closed_port):
    settings = {"clickhouse": {"url": f"http://127.0.0.1:{closed_port}"}, "spool": {"drain_timeout": "1s"}}
    with Server(tmp_path, settings, arguments=["--role", "collector"]) as server:
        server.send(Trace().llm().root())
        assert server.api.get("/readyz").status_code == 200
        assert server.stop() == 0
        assert "The spool is not empty" in server.log


def test_serve_says_how_to_connect_locks_its_data_reloads_rules_and_stops_on_ctrl_c(tmp_path):
    with Server(tmp_path, {"sampling": QUICK}) as server:
        assert f"OTEL_EXPORTER_OTLP_ENDPOINT={server.http_url}\n" in server.log
        assert "OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf" in server.log
        assert "_created" not in server.api.get("/metrics").raise_for_status().text
        assert "in use by another Fleetlens process" in refusal(tmp_path)

        before, after = Trace().llm().root(), Trace().llm().root()
        server.send(before)
        server.run(before, kept=False)
        server.config.write_text("sampling: {rules: [{name: all}]}")
        eventually(lambda: "Keeping the earlier sampling rules" in server.log)
        server.config.write_text(
            json.dumps({"sampling": {**QUICK, "rules": [{"name": "all", "action": "keep"}]}})
        )
        eventually(lambda: "Reloaded" in server.log)
        server.send(after)
        server.run(after, kept=True, keep_reason="rule")

        assert server.stop(signal.SIGINT) == 0
        assert "Traceback" not in server.log
