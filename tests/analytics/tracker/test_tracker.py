import pytest

from fleetlens_analytics.detectors.detector import Detector
from fleetlens_analytics.tracker.job import Tracker
from fleetlens_collector.loader import Loader
from fleetlens_core.clock import HOUR, MINUTE, SECOND
from fleetlens_core.model.kinds import Kind
from fleetlens_core.model.score import Score, Source
from fleetlens_core.model.slots import Slots
from fleetlens_core.queries.scores import publish_scores
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.feeds import Feed, Stream, new_batch_id
from testkit.traces import Trace
from tests.support.fleet import Fleet

pytestmark = pytest.mark.jobs("tracker")

REMOTE_PARENT = 0x300  # the span flags that say that the parent is in another process


def healthy(**options):
    return Trace(**options).llm(1000, 20).tool("search", {"q": "a"}, "found").llm(1200, 30).root()


def looping(rounds=12):
    trace = Trace()
    for _ in range(rounds):
        trace.llm().tool("lookup", {"id": 7}, "no such order")
    return trace


def grade(fleet, trace, value):
    score = Score(trace_id=trace.id, name="q", value=value, source=Source.GRADER, scored_at=fleet.clock.now())
    publish_scores(fleet.store, [score])
    fleet.advance(2)


def test_a_run_is_summarised_while_open_and_completes_once_idle(fleet):
    trace = healthy()
    fleet.send(trace.request(trace.spans[:1]))
    run = fleet.run(trace)
    assert (run.state, run.agent, run.llm_calls, run.input_tokens) == ("open", "shop", 1, 1000)

    fleet.send(trace.request(trace.spans[1:]))
    fleet.advance(27)
    assert fleet.run(trace).state == "open"
    fleet.advance(2)
    run = fleet.run(trace)
    assert (run.state, run.agent) == ("complete", "support")
    assert (run.spans, run.orphans, run.input_tokens) == (4, 0, 2200)


def test_a_run_without_its_root_is_incomplete_until_the_root_reopens_it(fleet):
    trace = healthy()
    fleet.send(trace.request(trace.spans[:-1]))
    fleet.advance(29 * 60)
    assert fleet.run(trace).state == "open"
    fleet.advance(60)
    closed = fleet.run(trace)
    assert (closed.state, closed.orphans) == ("incomplete", 3)

    fleet.advance(2 * 3600)
    fleet.send(trace.request(trace.spans[-1:]))
    assert fleet.run(trace).state == "open"
    fleet.advance(30)
    [run] = fleet.runs()
    assert (run.state, run.spans, run.orphans, run.first_closed) == ("complete", 4, 0, closed.first_closed)


def test_a_resend_neither_reopens_a_run_nor_changes_a_count(fleet):
    trace = healthy()
    fleet.send(trace, trace)
    fleet.advance(60)
    fleet.send(trace)
    [run] = fleet.runs()
    assert (run.state, run.spans, run.llm_calls) == ("complete", 4, 2)


@pytest.mark.parametrize("cache_bytes", [1, 8000, 10**6])
def test_open_runs_are_rebuilt_after_a_restart_or_an_eviction(open_fleet, cache_bytes):
    fleet = open_fleet(analytics={"cache_bytes": cache_bytes})
    grows, dies = healthy(), Trace().llm()
    fleet.send(grows.request(grows.spans[:1]), dies)
    fleet.advance(600, every=200)
    fleet.restart()
    fleet.send(grows.request(grows.spans[1:2]))
    fleet.send(grows.request(grows.spans[2:]))
    fleet.advance(1800)

    assert (fleet.run(grows).state, fleet.run(grows).spans) == ("complete", 4)
    assert fleet.run(dies).state == "incomplete"


def test_after_an_outage_collectors_get_time_to_deliver_before_runs_are_closed(fleet):
    trace = healthy()
    fleet.send(trace.request(trace.spans[:1]))
    fleet.clock.move_to(fleet.clock.now() + 60 * MINUTE)
    fleet.restart()
    fleet.advance(5)
    assert fleet.run(trace).state == "open"


@pytest.mark.jobs("tracker", "sampler")
@pytest.mark.parametrize("table", ["trace_index", "findings", "summaries", "batches"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_failure_between_any_two_writes_loses_and_doubles_nothing(fleet, table, restart):
    trace = looping().root()
    fleet.simulation.load([fleet.record(trace)])
    fleet.store.command(f"ALTER TABLE {table} ADD CONSTRAINT broken CHECK inserted_at < 0")
    with pytest.raises(StoreError):
        fleet.advance(1)
    fleet.store.command(f"ALTER TABLE {table} DROP CONSTRAINT broken")
    if restart:
        fleet.restart()
    fleet.advance(2)
    fleet.advance(60)

    assert [(run.spans, run.state) for run in fleet.runs()] == [(25, "complete")]
    assert len(fleet.findings("loop")) == 1
    assert fleet.verdict(trace).reason == "finding"


@pytest.mark.parametrize("restart", [False, True])
def test_a_finding_whose_manifest_failed_is_still_published(fleet, restart):
    fleet.simulation.load([fleet.record(looping())])
    fleet.store.command("ALTER TABLE batches ADD CONSTRAINT broken CHECK inserted_at < 0")
    with pytest.raises(StoreError):
        fleet.advance(1)
    fleet.store.command("ALTER TABLE batches DROP CONSTRAINT broken")
    if restart:
        fleet.restart()
    fleet.advance(2)

    published = [manifest.batch_id for manifest in Feed(fleet.store, Stream.FINDINGS, "test").poll()]
    assert fleet.findings("loop")[0].batch_id in published


def test_a_finding_that_later_spans_undo_is_withdrawn_even_after_a_restart(fleet):
    trace = Trace()
    for page in range(8):
        trace.tool("status", {}, "ready").tool("write", {"page": page}, f"wrote page {page}")
    fleet.send(trace.request(trace.spans[::2]))
    assert len(fleet.findings("loop")) == 1

    fleet.advance(600)
    fleet.restart()
    fleet.send(trace.request(trace.spans[1::2]))
    assert fleet.findings("loop") == []


@pytest.mark.parametrize("restart", [False, True])
def test_a_huge_trace_waits_between_revisions_and_loses_nothing(fleet, monkeypatch, restart):
    monkeypatch.setattr("fleetlens_analytics.tracker.revision_queue.COOLDOWN_PER_STEP", 5 * MINUTE)
    huge, small = Trace().llm().llm(), healthy()
    fleet.send(huge)
    fleet.send(huge.llm(), small)
    fleet.advance(400, every=200)
    assert (fleet.run(huge).spans, fleet.run(small).spans) == (2, 4)

    if restart:
        fleet.restart()
    fleet.advance(200)
    assert fleet.run(huge).spans == 3


def test_a_score_may_come_long_before_its_trace(fleet):
    trace = healthy()
    grade(fleet, trace, 0.25)
    assert fleet.runs() == []
    fleet.advance(3600)
    fleet.restart()
    fleet.send(trace)
    assert fleet.run(trace).scores == {"q": 0.25}


def test_once_its_steps_have_expired_only_scores_change_a_run(fleet):
    trace = looping().root()
    fleet.send(trace)
    fleet.advance(600)
    fleet.store.command("TRUNCATE TABLE steps")

    fleet.send(trace.llm(5000).request(trace.spans[-1:]))
    grade(fleet, trace, 0.9)
    [run] = fleet.runs()
    assert (run.state, run.spans, run.input_tokens, run.scores) == ("complete", 25, 12_000, {"q": 0.9})
    assert len(fleet.findings("loop")) == 1


def test_new_traces_are_not_looked_up_in_the_history(fleet, monkeypatch):
    fleet.send(*[healthy() for _ in range(20)])
    looked_up = []
    monkeypatch.setattr(
        "fleetlens_analytics.tracker.restore.first_seen_times", lambda _, ids: looked_up.extend(ids) or {}
    )
    fleet.send(*[healthy() for _ in range(20)])
    assert (len(fleet.runs()), looked_up) == (40, [])


def test_changing_the_number_of_replicas_loses_and_doubles_nothing(fleet):
    def replicas(count):
        return [Tracker(fleet.settings, fleet.store, Slots.share(n, count)) for n in range(count)]

    def deliver(part, trackers):
        fleet.simulation.load([fleet.record(trace.request(trace.spans[part])) for trace in traces])
        fleet.clock.move_to(fleet.clock.now() + 200 * SECOND)
        for tracker in trackers:
            tracker.tick()

    traces = [healthy() for _ in range(30)]
    old, new = replicas(2), replicas(3)
    deliver(slice(0, 1), old)
    deliver(slice(1, 2), old[:1])
    deliver(slice(2, 3), [*new, old[1]])
    deliver(slice(3, 4), new)

    assert [(run.state, run.spans) for run in fleet.runs()] == [("complete", 4)] * 30


def test_overlapping_replicas_give_one_summary_to_a_trace_that_arrives_across_the_hour(fleet):
    fast, slow = (Tracker(fleet.settings, fleet.store) for _ in range(2))
    fast.tick()
    slow.tick()
    trace, loader = healthy(), Loader(fleet.settings, fleet.store)
    spooled_first = new_batch_id(fleet.clock.now())
    fleet.clock.move_to(fleet.clock.now() + HOUR - SECOND)
    fleet.simulation.load([fleet.record(trace.request(trace.spans[1:]))])
    fast.tick()
    fleet.clock.move_to(fleet.clock.now() + 2 * SECOND)
    loader.load(spooled_first, [fleet.record(trace.request(trace.spans[:1]))])
    fast.tick()
    slow.tick()

    assert [run.spans for run in fleet.runs()] == [4]


def test_a_detector_that_fails_on_one_run_stops_no_other(open_store, caplog):
    def broken(view, settings, learned):
        raise ZeroDivisionError

    fleet = Fleet(*open_store())
    detectors = [Detector(kind=Kind.LOOP, title="Broken", assess=broken)]
    fleet.simulation.jobs = [Tracker(fleet.settings, fleet.store, detectors=detectors)]
    fleet.send(healthy(), healthy())
    assert [run.llm_calls for run in fleet.runs()] == [2, 2]
    assert caplog.text.count("further failures are only counted") == 1


def test_parent_cycles_become_orphans(fleet):
    a, b, c = "a" * 16, "b" * 16, "c" * 16
    trace = Trace().llm(span_id=a, parent=b).llm(span_id=b, parent=a).tool("t", span_id=c, parent=c).root()
    fleet.send(trace)
    fleet.finish()
    assert (fleet.run(trace).state, fleet.run(trace).orphans) == ("incomplete", 2)


def called_from_outside(service):
    trace = healthy(service=service)
    trace.spans[-1].parent_span_id, trace.spans[-1].flags = b"\x01" * 8, REMOTE_PARENT
    return trace


def test_a_remote_parent_is_missing_unless_the_service_is_a_configured_entry_point(open_fleet):
    fleet = open_fleet(sampling={"entry_points": ["gateway"]})
    entered, broken = called_from_outside("gateway"), called_from_outside("worker")
    fleet.send(entered, broken)
    fleet.finish()
    assert [fleet.run(trace).state for trace in (entered, broken)] == ["complete", "incomplete"]


@pytest.mark.jobs("tracker", "baselines")
def test_a_service_whose_callers_never_export_is_learned_as_an_entry_point(fleet):
    with_parent = [called_from_outside("worker").span("call", span_id="01" * 8, parent="") for _ in range(5)]
    fleet.send(*with_parent, *[called_from_outside(service) for service in ("gateway", "worker") * 20])
    fleet.advance(3000, every=1000)

    entered, broken = called_from_outside("gateway"), called_from_outside("worker")
    fleet.send(entered, broken)
    fleet.advance(60)
    assert [fleet.run(trace).orphans for trace in (entered, broken)] == [0, 1]
