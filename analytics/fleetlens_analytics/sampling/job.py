"""The sampler job: gives a verdict to each trace that closed or changed, or that something asked to keep."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from prometheus_client import Counter

from fleetlens_analytics.sampling.decision import Decider
from fleetlens_analytics.sampling.reasons import MAX_VALUES_PER_DIMENSION, SeenValues
from fleetlens_analytics.sampling.sweep import MAX_CLOCK_SKEW, SAMPLER, SAMPLER_FINDINGS, Sweep
from fleetlens_core.clock import DAY
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.run import Run
from fleetlens_core.model.slots import ALL_SLOTS, Slots
from fleetlens_core.model.verdict import Pin, Reason, Verdict
from fleetlens_core.queries.findings import CitedTraces, traces_cited_in_batches, traces_cited_with
from fleetlens_core.queries.learned import refresh_learned
from fleetlens_core.queries.pins import pinned_trace_ids, pins_in_batches, pins_of_traces
from fleetlens_core.queries.spans import attribute_values
from fleetlens_core.queries.summaries.sampling import (
    closed_traces_in_batches,
    count_decided_runs_by_value,
    read_slim_summaries,
)
from fleetlens_core.queries.trace_index import first_seen_times
from fleetlens_core.queries.verdicts import (
    publish_verdicts,
    publish_verdicts_after_crash,
    read_verdicts,
    traces_decided_since,
)
from fleetlens_core.settings import Settings
from fleetlens_core.settings.sampling import SamplingSettings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import LOOKBACK, Feed, Manifest, Stream, progress

_KEPT = Counter("fleetlens_kept_traces", "Traces that the sampler has decided to keep.", ["reason"])

_SEEN_VALUES_PERIOD = 7 * DAY
_MAX_PINNED = 200_000
_MAX_OPEN_WITH_VERDICT = 200_000

KeepRequests = dict[str, set[Reason]]
"""By trace id, the reasons for which pins and findings ask to keep the trace."""


class Sampler:
    """Reads new summaries, findings and pins, and writes verdicts for the traces of its slots.

    In memory it holds the counts for the caps, the dimension values seen in the past week, and the ids of
    pinned traces and of open traces that have a verdict. The sweep runs inside this job, so that no verdict
    in these slots changes while the sweep examines it.
    """

    name = SAMPLER
    interval = 2.0

    def __init__(self, settings: Settings, store: Store, slots: Slots = ALL_SLOTS) -> None:
        self._slots = slots
        self._store = store
        self._runs = Feed(store, Stream.RUNS, SAMPLER, slots)
        self._findings = Feed(store, Stream.FINDINGS, SAMPLER_FINDINGS, slots)
        self._learned = Learned()
        self._seen_values = SeenValues()
        self._seen_values_loaded_at: int | None = None
        self._decider = Decider(settings.sampling, self._learned, self._seen_values, slots.fraction)
        self._earlier = EarlierVerdicts(store)
        self._pinned = PinnedTraces(store, slots)
        self._sweep = Sweep(settings, store, slots)
        self._last_tick_finished = False

    def reconfigure(self, settings: SamplingSettings) -> None:
        """Use these rules, rates and caps from the next trace on."""
        self._decider.settings = settings

    def tick(self) -> bool:
        if not self._last_tick_finished:
            publish_verdicts_after_crash(self._store, progress(self._store, self.name, self._slots))
        self._last_tick_finished = False
        requests, unpinned = self._keep_requests(self._findings.poll().ids)
        batches = self._runs.poll()
        runs = closed_traces_in_batches(self._store, batches.ids, self._slots) if batches else {}
        runs |= read_slim_summaries(self._store, first_seen_times(self._store, requests.keys() - runs.keys()))
        if runs:
            self._decide(runs.values(), requests, unpinned, batches)
        self._findings.commit()
        self._runs.commit()
        self._last_tick_finished = True
        # The sweep must wait until every request to keep a trace has been read.
        return self._findings.behind or self._sweep.advance(self._runs.reached) or self._runs.behind

    def _keep_requests(self, batch_ids: list[str]) -> tuple[KeepRequests, set[str]]:
        """Return the requests in these batches, and the ids of the traces whose pin was withdrawn."""
        if not batch_ids:
            return defaultdict(set), set()
        requests = _requests_of_findings(traces_cited_in_batches(self._store, batch_ids))
        for trace_id in [trace_id for trace_id in requests if not self._slots.owns(trace_id)]:
            del requests[trace_id]
        changed = {pin.trace_id for pin in pins_in_batches(self._store, batch_ids)}
        pins = pins_of_traces(self._store, filter(self._slots.owns, changed))
        self._pinned.add(pin.trace_id for pin in pins)
        _add_pins(requests, pins)
        unpinned = {pin.trace_id for pin in pins if pin.withdrawn}
        # What findings asked for while the trace was pinned left no mark on its verdict.
        cited = _requests_of_findings(traces_cited_with(self._store, unpinned))
        for trace_id in unpinned:
            requests[trace_id] |= cited[trace_id]
        return requests, unpinned

    def _decide(
        self, runs: Collection[Run], requests: KeepRequests, unpinned: set[str], batches: Sequence[Manifest]
    ) -> None:
        refresh_learned(self._store, self._learned)
        self._refresh_seen_values()
        earlier = self._earlier.find(runs, requests, batches)
        # A pin may have arrived before its trace did.
        undecided = (run.trace_id for run in runs if run.trace_id not in earlier)
        _add_pins(requests, pins_of_traces(self._store, self._pinned.among(undecided)))
        keys = {key for rule in self._decider.settings.rules for key in rule.attributes}
        attributes = attribute_values(self._store, runs, keys) if keys else {}

        verdicts = []
        for run in sorted(runs, key=lambda run: run.ended_at):
            trace_id, before = run.trace_id, earlier.get(run.trace_id)
            if before and before.run_version > run.version and trace_id not in requests:
                continue
            requested, values = requests.get(trace_id, ()), attributes.get(trace_id, {})
            if verdict := self._decider.decide(run, before, requested, values, unpinned=trace_id in unpinned):
                verdicts.append(verdict)
        self._earlier.before_writing(verdicts)
        publish_verdicts(self._store, verdicts)
        self._earlier.after_writing(verdicts)
        for verdict in verdicts:
            if verdict.kept and not (verdict.trace_id in earlier and earlier[verdict.trace_id].kept):
                _KEPT.labels(verdict.reason.value).inc()

    def _refresh_seen_values(self) -> None:
        """Load the counts at start-up, and again every day so that old values are forgotten."""
        now = self._store.clock.now()
        if self._seen_values_loaded_at is None or now - self._seen_values_loaded_at >= DAY:
            counts = count_decided_runs_by_value(
                self._store,
                since=now - _SEEN_VALUES_PERIOD,
                decided_until=progress(self._store, self.name) - LOOKBACK,
                max_values=MAX_VALUES_PER_DIMENSION,
            )
            self._seen_values.load(counts)
            self._seen_values_loaded_at = now


def _requests_of_findings(cited: Iterable[CitedTraces]) -> KeepRequests:
    requests: KeepRequests = defaultdict(set)
    for trace_id, examples, controls in cited:
        if trace_id:
            requests[trace_id].add(Reason.FINDING)
        for example in examples:
            requests[example].add(Reason.FINDING if trace_id else Reason.COHORT_EXAMPLE)
        for control in controls:
            requests[control].add(Reason.COHORT_CONTROL)
    return requests


def _add_pins(requests: KeepRequests, pins: Iterable[Pin]) -> None:
    for pin in pins:
        if not pin.withdrawn:
            requests[pin.trace_id].add(pin.reason)


class PinnedTraces:
    """The ids of the traces that have had a pin, so that the others need no look-up."""

    def __init__(self, store: Store, slots: Slots) -> None:
        self._store = store
        self._slots = slots
        self._ids: set[str] = set()
        self._load_at = 0

    def add(self, trace_ids: Iterable[str]) -> None:
        if len(self._ids) < _MAX_PINNED:
            self._ids.update(trace_ids)

    def among(self, trace_ids: Iterable[str]) -> Iterable[str]:
        """Return those that may have a pin. The ids are loaded daily, to forget the pins that expired."""
        if (now := self._store.clock.now()) >= self._load_at:
            self._ids, self._load_at = pinned_trace_ids(self._store, self._slots, _MAX_PINNED), now + DAY
        return trace_ids if len(self._ids) >= _MAX_PINNED else self._ids.intersection(trace_ids)


class EarlierVerdicts:
    """Finds the verdicts that traces already have, and avoids the full look-up for most traces.

    Trace ids are random, so looking up a few hundred of them reads every verdict of their hours. But a trace
    gets its first verdict only when it closes, unless something asked to keep it. So if a trace has just
    closed for the first time, any verdict was either written since then, which is cheap to check, or written
    while the trace was open, which this class remembers.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._open_with_verdict: set[str] = set()
        self._complete_since: int | None = None
        """`_open_with_verdict` is complete for the traces that were first seen after this time."""

    def find(
        self, runs: Collection[Run], requested: Collection[str], batches: Sequence[Manifest]
    ) -> dict[str, Verdict]:
        """Return verdicts by trace id. Each run must be in `requested`, or be closed and from `batches`."""
        if self._complete_since is None or len(self._open_with_verdict) > _MAX_OPEN_WITH_VERDICT:
            self._open_with_verdict, self._complete_since = set(), self._store.now() + MAX_CLOCK_SKEW
        just_closed, to_look_up = {}, {}
        for run in runs:
            if (
                run.first_seen > self._complete_since
                and run.trace_id not in requested
                and run.trace_id not in self._open_with_verdict
                and run.first_closed > batches[0].published_at - LOOKBACK
            ):
                just_closed[run.trace_id] = run
            else:
                to_look_up[run.trace_id] = run.first_seen
        for ids in in_chunks(just_closed):
            since = min(just_closed[trace_id].first_closed for trace_id in ids) - MAX_CLOCK_SKEW
            for trace_id in traces_decided_since(self._store, ids, since):
                to_look_up[trace_id] = just_closed[trace_id].first_seen
        return read_verdicts(self._store, to_look_up)

    def before_writing(self, verdicts: Iterable[Verdict]) -> None:
        """Remember open traces before the insert, because an insert that fails may still be applied."""
        self._open_with_verdict.update(verdict.trace_id for verdict in verdicts if not verdict.closed)

    def after_writing(self, verdicts: Iterable[Verdict]) -> None:
        self._open_with_verdict.difference_update(verdict.trace_id for verdict in verdicts if verdict.closed)
