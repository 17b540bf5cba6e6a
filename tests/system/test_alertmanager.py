"""Debian's Alertmanager, unpacked into .peers so that no service is installed or started."""

import json
import re
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from fleetlens_core.clock import MINUTE, SimulatedClock
from testkit.server import eventually
from tests.support.incidents import OnCall, deliver

pytestmark = pytest.mark.system

PACKAGE = "prometheus-alertmanager"
PEER = Path(__file__).parents[2] / ".peers" / "alertmanager"
# Debian's build reads its templates from a fixed path, with no flag to change it. The test runs a copy
# in which that path is relative, and of the same length, so that nothing outside .peers is touched.
INSTALLED, UNPACKED = b"/usr/share/prometheus/alertmanager", b"usr//share/prometheus/alertmanager"


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    binary = PEER / "usr/bin" / PACKAGE
    if not binary.exists():
        downloads = tmp_path_factory.mktemp("deb")
        download = ["apt-get", "download", PACKAGE]
        if subprocess.run(download, cwd=downloads).returncode:
            subprocess.run(["apt-get", "update"], check=True)
            subprocess.run(download, cwd=downloads, check=True)
        PEER.mkdir(parents=True, exist_ok=True)
        subprocess.run(["dpkg-deb", "--extract", next(downloads.glob("*.deb")), PEER], check=True)
    relocated = PEER / "alertmanager"
    relocated.write_bytes(binary.read_bytes().replace(INSTALLED, UNPACKED))
    relocated.chmod(0o755)
    return relocated


@pytest.fixture
def alertmanager(program, tmp_path):
    config, log = tmp_path / "alertmanager.yml", tmp_path / "alertmanager.log"
    config.write_text(json.dumps({"route": {"receiver": "nobody"}, "receivers": [{"name": "nobody"}]}))
    command = [
        program,
        f"--config.file={config}",
        f"--storage.path={tmp_path / 'storage'}",
        "--web.listen-address=127.0.0.1:0",
        "--web.external-url=http://127.0.0.1",
        "--cluster.listen-address=",
    ]
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=PEER, stderr=output)

    def address():
        assert process.poll() is None, log.read_text()
        return re.search(r"address=(127\.0\.0\.1:[1-9]\d*)", log.read_text())

    try:
        yield f"http://{eventually(address)[1]}"
    finally:
        process.terminate()
        process.wait(30)


def test_alertmanager_shows_the_alert_keeps_it_while_it_fires_and_resolves_it(open_store, alertmanager):
    # Fleetlens's clock starts in the past and catches up, so Alertmanager sees minutes pass in seconds.
    clock = SimulatedClock(time.time_ns() - 30 * MINUTE)
    desk = OnCall(open_store, {"type": "alertmanager", "url": alertmanager}, clock=clock)

    def after(seconds):
        desk.advance(seconds)
        deliver(desk.notifier)
        return httpx.get(f"{alertmanager}/api/v2/alerts", trust_env=False).raise_for_status().json()

    desk.find()
    (shown,) = after(1)
    assert shown["labels"] == {
        "alertname": "FleetlensLoop",
        "incident": desk.incidents()[0].id,
        "kind": "loop",
        "severity": "warning",
        "agent": "support",
    }
    assert shown["annotations"]["summary"] == "support: Runs are looping on search"

    desk.restart()
    (kept,) = after(360)
    assert (kept["fingerprint"], kept["status"]["state"]) == (shown["fingerprint"], "active")
    assert kept["endsAt"] > shown["endsAt"]

    desk.find(30)
    (escalated,) = after(1)
    assert escalated["labels"]["severity"] == "critical"

    desk.healthy()
    assert after(16 * 60) == []
