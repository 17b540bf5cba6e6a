import json

import httpx
import pytest
from typer.testing import CliRunner

from fleetlens.main import app
from testkit.api import api_client
from testkit.traces import Trace
from tests.support.incidents import looping

pytestmark = pytest.mark.jobs("tracker", "incidents")


@pytest.fixture
def command(fleet, monkeypatch):
    """Runs a command against the fleet's API, in this process. Returns its output, or its error."""
    api = api_client(fleet)
    monkeypatch.setattr(httpx, "get", lambda url, timeout, **options: api.get(url, **options))

    def run(*arguments):
        result = CliRunner().invoke(app, [*arguments, "--url", "http://localhost"])
        return f"error: {result.exception}" if result.exception else result.output

    return run


def test_incidents_are_listed_and_one_is_shown_with_its_explanation(fleet, command):
    assert "No ongoing incidents" in command("incidents", "list")
    fleet.send(looping(fleet.clock.now()).root())
    fleet.advance(30)
    (incident,) = json.loads(command("incidents", "list", "--json"))["items"]
    assert incident["title"] in command("incidents", "list")
    explanation = json.loads(command("incidents", "show", incident["id"], "--json"))["explanation"]
    assert explanation["summary"] in command("incidents", "show", incident["id"])
    api_client(fleet).post(f"/api/v1/incidents/{incident['id']}/close")
    fleet.advance(30)
    assert [incident["id"] in command("incidents", "list", *flag) for flag in ([], ["--all"])] == [
        False,
        True,
    ]
    assert "32 hex digits" in command("incidents", "show", "first")


def test_runs_are_searched_and_one_is_shown_as_plain_text(fleet, command):
    trace = Trace().tool("pay", {"order": 7}, "\x1b[2J[red]Card declined").root({"user.id": "ann"})
    fleet.send(trace, silent := Trace().llm().root())
    found = command("runs", "list", "card DECLINED")
    assert (trace.id in found, silent.id in found, "1 run without content" in found) == (True, False, True)
    assert "No run matches" in command("runs", "list", "--tool", "pay", "--user", "bob")
    shown = command("runs", "show", trace.id[:10])
    assert ("user: ann" in shown, "[red]Card declined" in shown, "\x1b" in found + shown) == (
        True,
        True,
        False,
    )
    assert "success<0.5" in command("runs", "list", "--score", "success")
    assert "No run's id starts with" in command("runs", "show", "0" * 12)

    fleet.store.delete("hot_spans", "1", None)
    assert "expired" in command("runs", "show", trace.id)
    assert trace.id in command("runs", "show", trace.id)
