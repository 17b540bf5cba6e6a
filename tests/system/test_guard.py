"""The guard in real LangGraph under OpenInference, against `fleetlens serve`."""

import hashlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from testkit.clickhouse import PEERS
from testkit.server import Server, eventually

pytestmark = pytest.mark.system

PROJECT = Path(__file__).parents[2]
AGENT = Path(__file__).with_name("langgraph_agent")
SETTINGS = {
    "access": {
        "tokens": [{"env": "AGENT", "scopes": ["ingest", "verdict"]}, {"env": "READER", "scopes": ["read"]}]
    },
    "sampling": {"settle": "1s"},
}


@pytest.fixture(scope="module")
def packages():
    requirements = AGENT / "requirements.txt"
    version = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
    directory = PEERS / f"langgraph-{version}"
    if not (directory / "installed").exists():
        install = [
            "install",
            "--quiet",
            "--no-warn-conflicts",
            "--upgrade",
            "--target",
            directory,
            "--requirement",
            requirements,
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        (directory / "installed").touch()
    return directory


def play(packages, server, state):
    """With `-S`, the agent has none of the server's packages."""
    path = os.pathsep.join(map(str, (packages, PROJECT / "guard", PROJECT / "examples")))
    command = [sys.executable, "-S", AGENT / "play.py", server.url, server.http_url, "agent", state]
    env = {"PYTHONPATH": path, "LANGSMITH_TRACING": "false"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    warnings = [line for line in done.stderr.splitlines() if line.startswith("fleetlens_guard")]
    return json.loads(done.stdout), warnings


def test_a_stuck_graph_is_stopped_a_converging_one_finishes_and_neither_waits_for_the_server(
    packages, tmp_path
):
    with Server(tmp_path, SETTINGS, env={"AGENT": "agent", "READER": "reader"}) as server:
        server.api.headers["Authorization"] = "Bearer reader"
        runs, warnings = play(packages, server, "up")
        assert warnings == []
        for run in runs["stuck"]:
            assert run["stop"] == [run["trace_id"], "loop"]
            assert run["rounds_after_verdict"] <= 3
            ended = server.run(run["trace_id"], state="complete")
            assert (ended["stopped"], ended["outcome"], ended["finding_kinds"]) == (True, None, ["loop"])
        for run in runs["converging"]:
            assert (run["stop"], run["rounds"]) == (None, 5)
            assert server.run(run["trace_id"], state="complete")["outcome"] == "ok"

        def obeyed():
            (incident,) = server.api.get("/api/v1/incidents").json()["items"] or [None]
            stops = incident and server.api.get(f"/api/v1/incidents/{incident['id']}").json()["stops"]
            return stops and stops["runs"] == stops["obeyed"] == 2

        eventually(obeyed)

        for state, sent in (("hanging", signal.SIGSTOP), ("killed", signal.SIGKILL)):
            server.process.send_signal(sent)
            runs, warnings = play(packages, server, state)
            ends = [(run["stop"], run["rounds"]) for run in (*runs["stuck"], *runs["converging"])]
            assert ends == [(None, 30), (None, 30), (None, 5), (None, 5)]
            # Only background threads use the network, so no run can have waited for it.
            assert {name for name in runs["connecting"] if "BatchSpan" not in name} == {"fleetlens-guard"}
        [warning] = warnings
        assert "Runs go on unguarded" in warning
