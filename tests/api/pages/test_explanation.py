import threading

import pytest

from fleetlens_api.services import explanations
from fleetlens_core.store.errors import OverLimitError
from testkit.api import api_client
from tests.support.incidents import OnCall
from tests.support.pages import visit
from tests.support.releases import INCIDENT_ID, Shop


@pytest.mark.jobs("tracker")
def test_the_page_opens_with_the_explanation_that_the_api_gives(fleet):
    shop = Shop(fleet)
    shop.break_with("error")
    shop.serve("v1", runs=60)
    client = api_client(fleet)
    answer = client.get(f"/api/v1/incidents/{INCIDENT_ID}/explanation").json()
    page = visit(client, f"/incidents/{INCIDENT_ID}")

    [cause] = answer["shared"]["causes"]
    top = page.text[: page.text.index("Began")]
    for words in (cause["summary"], "50 of 60 bad runs", answer["releases"][0]["summary"], "Back to normal"):
        assert words in top
    assert "invalid date {…} in <b>start</b>" in top
    [example] = {link for link in page.links if cause["example"]["span_id"] in link}
    assert visit(client, example).open_span == cause["example"]["span_id"]


@pytest.fixture
def desk(open_store):
    desk = OnCall(open_store)
    desk.find()
    desk.page = lambda: visit(api_client(desk), f"/incidents/{desk.incidents()[0].id}").text
    return desk


@pytest.mark.parametrize("error", [OverLimitError("too slow"), ZeroDivisionError()])
def test_the_incident_can_be_acknowledged_when_its_explanation_fails(desk, monkeypatch, error):
    def fail(*_):
        raise error

    monkeypatch.setattr(explanations, "explain", fail)
    assert "could not be worked out" in (text := desk.page())
    assert "Acknowledge" in text
    monkeypatch.undo()
    assert "too early to say" in desk.page()


def test_a_slow_explanation_is_worked_out_once_and_shown_on_a_later_visit(desk, monkeypatch):
    released, calls, explain = threading.Event(), [], explanations.explain

    def slow(*arguments):
        calls.append(arguments)
        released.wait(60)
        return explain(*arguments)

    monkeypatch.setattr(explanations, "explain", slow)
    monkeypatch.setattr(explanations, "_WAIT_SECONDS", 0.01)
    try:
        for text in (desk.page(), desk.page()):
            assert "still being worked out" in text
            assert "Acknowledge" in text
    finally:
        released.set()
    monkeypatch.setattr(explanations, "_WAIT_SECONDS", 30)
    assert "too early to say" in desk.page()
    assert len(calls) == 1
