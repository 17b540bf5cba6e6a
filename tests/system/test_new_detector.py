"""A new detector is one new file and one line in `kinds.py`.

Each test changes a copy of the packages and runs a subprocess on that copy.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fleetlens_analytics.alerts.notifier import Notifier
from fleetlens_core.clock import SimulatedClock
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.migrations import migrate
from testkit.api import api_client
from testkit.traces import START, Trace
from tests.support.fleet import Fleet
from tests.support.incidents import deliver
from tests.support.pages import visit
from tests.support.receiver import Receiver

pytestmark = pytest.mark.system

ROOT = Path(__file__).parents[2]
PACKAGES = ("core", "collector", "analytics", "api", "cli")
KIND = "oversized_result"
IMPORT_REGISTRY = ("-c", "import fleetlens_analytics.detectors.registry")


@pytest.fixture
def copy(tmp_path):
    """A copy of the packages, with the sample's kind added but not its file."""
    for package in PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package)
    kinds = tmp_path / "core/fleetlens_core/model/kinds.py"
    last = '    REPLAY_DIVERGENCE = "replay_divergence"\n'
    kinds.write_text(kinds.read_text().replace(last, f'{last}    {KIND.upper()} = "{KIND}"\n'))
    return tmp_path


def add_sample(copy, name):
    shutil.copy(ROOT / "examples/sample_detector.py", copy / "analytics/fleetlens_analytics/detectors" / name)


def run_python(copy, *arguments):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(str(copy / each) for each in PACKAGES)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)


def test_the_sample_detector_shows_up_everywhere(copy):
    add_sample(copy, "oversized_result.py")
    result = run_python(copy, "-m", "tests.system.test_new_detector", str(copy / "data"))
    assert result.returncode == 0, result.stderr
    seen = json.loads(result.stdout)

    summary, title = "read_log returned 66,000 characters.", "support: Oversized results from read_log"
    assert {(each["kind"], each["summary"]) for each in seen["findings"]} == {(KIND, summary)}
    [incident] = seen["incidents"]
    assert (incident["kind"], incident["title"], incident["severity"]) == (KIND, title, "warning")
    assert title in seen["alert"]
    assert "disk is full" in seen["alert"]
    assert seen["rates"] == {"support": 0.75, "no-content": 0}
    assert KIND in seen["blinds"]["no_tool_content"]
    pages = seen["pages"]
    assert title in pages["incidents"]
    assert title in pages["incident"]
    assert "oversized result rate" in pages["incident"].lower()
    assert summary in pages["findings"]
    assert summary in pages["run"]
    assert "oversized result" in pages["coverage"].lower()


def test_a_kind_without_a_declaration_fails_at_import(copy):
    assert f"{KIND} has no declaration" in run_python(copy, *IMPORT_REGISTRY).stderr


def test_a_kind_with_two_declarations_fails_at_import_and_names_both_files(copy):
    add_sample(copy, "first.py")
    add_sample(copy, "second.py")
    error = run_python(copy, *IMPORT_REGISTRY).stderr
    assert f"{KIND} has two declarations" in error
    assert "detectors.first and in fleetlens_analytics.detectors.second" in error


def observe(data_dir, receiver):
    """Runs in the subprocess. Sends some runs, and returns what a user then sees."""
    destination = {"type": "webhook", "url": receiver.url, "include_content": True}
    settings = Settings.model_validate({"data_dir": data_dir, "alerts": {"destinations": [destination]}})
    store = Store(settings, SimulatedClock(START))
    migrate(store, settings)
    fleet, client = Fleet(settings, store), api_client(settings, store)
    log = "disk is full, retrying" * 3000
    oversized = [Trace().llm().tool("read_log", {"file": "app.log"}, log).root() for _ in range(30)]
    normal = [Trace().llm().tool("read_log", {"file": "app.log"}, "empty").root() for _ in range(10)]
    fleet.send(*oversized, *normal, Trace("no-content").llm().tool("read_log").root())
    fleet.advance(120, every=30)
    deliver(Notifier(settings, store))

    def items(resource, **params):
        return client.get(f"/api/v1/{resource}", params=params).json()["items"]

    incidents = items("incidents")
    pages = {
        "incidents": "/incidents",
        "incident": f"/incidents/{incidents[0]['id']}",
        "findings": "/findings",
        "run": f"/runs/{oversized[0].id}",
        "coverage": "/coverage",
    }
    rates = items("cohorts", metric=f"{KIND}_rate", by="agent")
    return {
        "findings": items("findings", kind=KIND),
        "incidents": incidents,
        "alert": receiver.requests[0].body.decode(),
        "rates": {each["cohort"]["agent"]: each["value"] for each in rates},
        "blinds": {spot["gap"]: spot["blinds"] for each in items("coverage") for spot in each["blind_spots"]},
        "pages": {name: visit(client, path).text for name, path in pages.items()},
    }


if __name__ == "__main__":
    with Receiver() as webhook:
        print(json.dumps(observe(sys.argv[1], webhook)))
