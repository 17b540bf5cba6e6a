import json

import pytest

from fleetlens_api.models.runs import RunQuery
from fleetlens_api.services.runs import run_filter
from fleetlens_core.clock import DAY, SECOND
from fleetlens_core.queries import search, spans
from fleetlens_core.store.errors import StoreError
from testkit.api import api_client, every_item
from testkit.traces import Trace

pytestmark = pytest.mark.jobs("tracker")

RUNS = "/api/v1/runs"


def found(api, q, **params):
    return [run["trace_id"] for run in every_item(api, RUNS, q=q, **params)]


def asking(*texts):
    messages = [{"role": "user", "parts": [{"type": "text", "content": text}]} for text in texts]
    return {"gen_ai.input.messages": json.dumps(messages)}


def test_a_phrase_is_found_in_messages_arguments_results_and_errors(fleet):
    arguments = json.dumps({"city": "Zürich", "id": 7})
    call = {
        "role": "assistant",
        "tool_calls": [{"id": "c1", "function": {"name": "f", "arguments": arguments}}],
    }
    flat = {"llm.input_messages.0.message.role": "user", "llm.input_messages.0.message.content": "Flat out"}
    raised = Trace().tool("pay")
    raised.spans[0].events.add(name="exception").attributes.add(
        key="exception.message"
    ).value.string_value = "Boom!"
    traces = {
        "ВЕРНИТЕ деньги": Trace().llm(attributes=asking("Верните ДЕНЬГИ, пожалуйста")),
        "退款": Trace().llm(text="我想申请退款。"),
        'said "no" 😀': Trace().llm(text='She said "no" 😀 twice'),
        "100% of a_b": Trace().tool("sum", {"of": "100% of a_b"}),
        "c:\\new\\table": Trace().tool("read", result={"path": "C:\\new\\table.csv"}),
        "o'brien {x:String}": Trace().tool("read", result="Mr O'Brien {x:String}"),
        '"city": "zürich"': Trace().llm(attributes={"gen_ai.output.messages": json.dumps([call])}),
        "card declined": Trace().tool("pay", error="Card\ndeclined"),
        "flat out": Trace().llm(attributes=flat),
        "boom!": raised,
        '"bob", "role": "user"': Trace().tool("who", result=[{"name": "bob", "role": "user"}]),
    }
    fleet.send(*(trace.root() for trace in traces.values()), Trace().tool("sum", "1000 of aXb").root())
    api = api_client(fleet)
    for phrase, trace in traces.items():
        page = api.get(RUNS, params={"q": phrase}).json()
        assert [run["trace_id"] for run in page["items"]] == [trace.id], phrase
        (match,) = page["search"]["matches"]
        assert (match["by"], match["span_id"]) == ("phrase", trace.spans[0].span_id.hex())
        assert match["excerpt"]["match"]
    assert api.get(RUNS, params={"q": "верните"}).json()["search"]["matches"][0]["excerpt"] == {
        "before": "",
        "match": "Верните",
        "after": " ДЕНЬГИ, пожалуйста",
    }
    for framing_or_absent in ("assistant", "parts", "gpt-4o", "u0412", "%%", "declined twice", "\0"):
        assert found(api, framing_or_absent) == []
    assert api.get(RUNS, params={"q": "  "}).status_code == 422
    assert "search" not in api.get(RUNS).json()


def test_a_text_is_stored_once_for_each_trace_that_has_it(fleet):
    first, second = Trace(), Trace()
    for trace in (first, second):
        fleet.send(trace.llm(attributes=asking("one fish")))
        trace.llm(attributes=asking("one fish", "two fish"))
        fleet.send(trace.request(trace.spans[1:]))
    stored = fleet.store.rows("SELECT search_text FROM hot_spans")
    assert sorted(stored) == [("one fish",), ("one fish",), ("two fish",), ("two fish",)]
    fleet.finish()
    assert found(api_client(fleet), "one fish") == [second.id, first.id]


def test_a_batch_that_failed_is_searchable_once_it_is_loaded_again(fleet, monkeypatch):
    def refuse(*_):
        raise StoreError("down")

    trace = Trace().llm(text="second try").root()
    with monkeypatch.context() as patch:
        patch.setattr("fleetlens_collector.loader.insert_hot_spans", refuse)
        with pytest.raises(StoreError):
            fleet.send(trace)
    fleet.send(trace)
    assert found(api_client(fleet), "second try") == [trace.id]


def test_a_redacted_secret_cannot_be_found(open_fleet):
    fleet = open_fleet(redaction={"emails": True})
    fleet.send(trace := Trace().llm(text="Write to ann@example.com today").root())
    api = api_client(fleet)
    assert (found(api, "ann@example"), found(api, "write to")) == ([], [trace.id])


def test_spans_from_an_earlier_release_are_searched(fleet, monkeypatch):
    def without_columns(store, rows, batch_id):
        spans.insert_hot_spans(store, rows.drop_columns(["search_text", "has_content", "is_cut"]), batch_id)

    monkeypatch.setattr("fleetlens_collector.loader.insert_hot_spans", without_columns)
    fleet.send(trace := Trace().llm(text='Le "Café" R&D\nest fermé').root(), Trace().llm().root())
    page = api_client(fleet).get(RUNS, params={"q": 'le "CAFÉ" r&d est'}).json()
    assert [run["trace_id"] for run in page["items"]] == [trace.id]
    assert (page["search"]["searched"], page["search"]["no_content"]) == (1, 1)


def test_q_also_finds_a_user_a_session_and_the_start_of_a_trace_id(fleet):
    ann = Trace().llm().root({"user.id": "ann", "session.id": "s-1"})
    about_ann = Trace().llm(text="Ann called").root()
    fleet.send(ann, about_ann)
    api = api_client(fleet)

    def matches(q):
        return {
            each["trace_id"]: each["by"]
            for each in api.get(RUNS, params={"q": q}).json()["search"]["matches"]
        }

    assert matches("ann") == {ann.id: "user_id", about_ann.id: "phrase"}
    assert matches("s-1") == {ann.id: "session_id"}
    assert matches(ann.id[:10].upper()) == {ann.id: "trace_id"}


def test_pages_of_a_search_give_each_match_and_count_each_run_once(fleet, monkeypatch):
    monkeypatch.setattr(search, "_FIRST_SLICE", 2)
    monkeypatch.setattr(search, "_LATER_SLICES", 5)
    traces = [Trace(f"a{n % 2}").llm(n + 1, text="hay" if n % 3 else "needle").root() for n in range(12)]
    fleet.send(*traces[:6])
    fleet.advance(3 * 3600)
    fleet.send(*traces[6:])
    api = api_client(fleet)
    needles = [trace.id for trace in traces[::3]]
    assert found(api, "needle", limit=1, sort="input_tokens") == needles
    assert found(api, "needle", agent="a1", sort="input_tokens") == needles[1::2]
    first = api.get(RUNS, params={"q": "needle", "limit": 2}).json()
    second = api.get(RUNS, params={"q": "needle", "limit": 2, "cursor": first["next"]}).json()
    assert {run["trace_id"] for run in first["items"]} == set(needles[2:])
    assert {run["trace_id"] for run in second["items"]} == set(needles[:2])
    assert (second["next"], first["search"]["searched"] + second["search"]["searched"]) == (None, 12)

    def with_no_time(after):
        wanted = run_filter(fleet.store, fleet.settings, RunQuery())
        order = {"sort": "input_tokens", "after": after, "limit": 10}
        return search.find_text(fleet.store, wanted, "needle", **order, seconds=-1)

    stopped = with_no_time(None)
    assert (stopped.out_of_time, [hit.trace_id for hit in stopped.hits]) == (True, needles[:1])
    assert [hit.trace_id for hit in with_no_time(stopped.next).hits] == needles[1:2]


@pytest.mark.jobs("tracker", "sampler")
def test_a_search_says_what_it_could_not_read(open_fleet):
    fleet = open_fleet(sampling={"baseline_rate": 0}, limits={"value_bytes": 200})
    kept, expired, dropped = (Trace().llm(text="needle").root() for _ in range(3))
    api = api_client(fleet)
    for trace in (kept, expired):
        api.post(f"/api/v1/traces/{trace.id}/pin")
    rule_out_first_runs = [Trace().llm(text="hay").root() for _ in range(30)]
    fleet.send(*rule_out_first_runs)
    fleet.finish()
    fleet.send(kept, expired, dropped)
    fleet.finish()
    fleet.advance(DAY / SECOND, every=6 * 3600)
    fleet.store.delete("spans", "trace_id = {id:String}", {"id": expired.id})
    now = fleet.clock.now()
    fleet.send(Trace(at=now).tool("read", result="x " * 200 + "needle").root(), Trace(at=now).llm().root())

    page = api.get(RUNS, params={"q": "needle"}).json()
    assert [run["trace_id"] for run in page["items"]] == [kept.id]
    gone = sum(run["kept"] is False for run in every_item(api, RUNS) if run["started_at"] < "2026-01-02")
    counts = {
        name: page["search"][name] for name in ("searched", "cut", "no_content", "sampled_out", "expired")
    }
    assert counts == {"searched": 33 - gone, "cut": 1, "no_content": 1, "sampled_out": gone, "expired": 1}
    assert gone > 0
    assert len(page["search"]["notes"]) == 4


def test_without_stored_content_a_search_says_so_and_a_user_is_only_a_hash(open_fleet):
    fleet = open_fleet(redaction={"store_content": False})
    fleet.send(trace := Trace().llm(text="needle").root({"user.id": "ann@example.com"}))
    api = api_client(fleet)
    page = api.get(RUNS, params={"q": "needle"}).json()
    assert page["items"] == []
    assert "store_content" in page["search"]["notes"][0]
    assert found(api, "ann@example.com") == [trace.id]
    assert len(every_item(api, RUNS, user_id="ann@example.com")) == 1
    for table in ("hot_spans", "steps", "summaries"):
        assert "ann@" not in str(fleet.store.rows(f"SELECT * FROM {table}"))
