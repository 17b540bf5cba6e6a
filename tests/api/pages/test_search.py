import pytest

from testkit.api import api_client
from testkit.traces import Trace
from tests.api.test_transcripts import WHOLE, chat
from tests.support.pages import visit

pytestmark = pytest.mark.jobs("tracker")


def follow(api, page):
    return visit(api, next(link for link in page.links if link.startswith("/conversation")))


def test_a_phrase_leads_to_its_whole_session_with_the_phrase_marked(fleet):
    fleet.send(*chat(), Trace().llm().root())
    api = api_client(fleet)
    results = visit(api, "/runs", q="DONE.")
    assert "Searched the text of 3 runs" in results.text
    assert "1 run without content" in results.text
    page = follow(api, results)
    at = 0
    for text in (each for each in WHOLE if "{" not in each):
        at = page.text.index(text, at) + 1
    assert page.text.count("Where is it?") == 1
    assert [attributes for tag, attributes in page.tags if tag == "mark"] == [{"id": "found"}]
    assert "Refund?" in follow(api, visit(api, "/runs", session_id="a/b")).text


def test_a_phrase_at_the_end_of_a_long_turn_is_shown_as_text(fleet):
    fleet.send(Trace().tool("read", result="word " * 5000 + "<b>needle</b>").root())
    api = api_client(fleet)
    results = visit(api, "/runs", q="<b>needle")
    for page in (results, follow(api, results)):
        assert "word <b>needle</b>" in page.text
        assert "b" not in dict(page.tags)


def test_the_start_of_a_trace_id_opens_its_run(fleet):
    fleet.send(trace := Trace().llm().root(), Trace().llm().root())
    api = api_client(fleet)
    assert api.get("/runs", params={"q": trace.id[:10]}).url.path == f"/runs/{trace.id}"
    assert "No run matches" in visit(api, "/runs", q="nothing").text
    visit(api, "/conversation", 422)
    visit(api, "/conversation", 404, session_id="other")


def test_the_form_filters_runs_and_keeps_a_mistake(fleet):
    paid, failed = Trace().tool("pay").root(scores={"success": 1}), Trace().tool("read", error="gone").root()
    fleet.send(paid, failed)
    api = api_client(fleet)
    api.post(f"/api/v1/traces/{failed.id}/pin")
    cases = [({"tool": "pay"}, paid), ({"score": "success>0.5"}, paid), ({"error": "any"}, failed)]
    for params, trace in (*cases, ({"only": "pinned"}, failed)):
        listed = [link for link in visit(api, "/runs", **params).links if link.startswith("/runs/")]
        assert listed == [f"/runs/{trace.id}"], params
    page = visit(api, "/runs", 422, score="success", tool="pay")
    fields = {each.get("name"): each for tag, each in page.tags if tag == "input"}
    assert (fields["tool"]["value"], fields["score"]["aria-invalid"]) == ("pay", "true")
    assert "success<0.5" in page.text
