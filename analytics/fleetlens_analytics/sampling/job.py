"""The sampler's tick: judge the traces that closed or changed, or that someone asked to keep."""

from collections import defaultdict
from collections.abc import Collection

from prometheus_client import Counter

from fleetlens_analytics.sampling.attributes import read_attributes
from fleetlens_analytics.sampling.earlier import EarlierVerdicts
from fleetlens_analytics.sampling.judge import Judge
from fleetlens_analytics.sampling.novelty import Novelty
from fleetlens_analytics.sampling.sweep import Sweep
from fleetlens_core.model.run import Run
from fleetlens_core.model.verdict import Reason
from fleetlens_core.queries import lookup
from fleetlens_core.queries.learned import Learned
from fleetlens_core.settings import Settings
from fleetlens_core.settings.sampling import SamplingSettings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import Feed, Manifest, Stream, progress, publish_stranded, write_batch

_KEPT = Counter("fleetlens_kept_traces", "Traces that have been given a keep.", ["reason"])
_IN_BATCHES = "batch_id IN {ids:Array(String)}"
# Two thirds of a summary's bytes, which no reason or rule tests.
_UNREAD = "'' AS details, '' AS score_details, map() AS measures, map() AS labels, [] AS gaps"

Asked = dict[str, set[Reason]]


class Sampler:
    """The sweep shares this job, so that no verdict changes while a partition is being examined."""

    name = "sampler"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store) -> None:
        self._store = store
        self._runs = Feed(store, Stream.RUNS, self.name)
        self._findings = Feed(store, Stream.FINDINGS, "sampler_findings")
        self._learned = Learned()
        self._novelty = Novelty()
        self._judge = Judge(settings.sampling, self._learned, self._novelty)
        self._earlier = EarlierVerdicts(store)
        self._sweep = Sweep(settings, store)
        self._interrupted = True

    def reconfigure(self, settings: SamplingSettings) -> None:
        """Use these rules, rates and caps from the next trace on."""
        self._judge.settings = settings

    def tick(self) -> bool:
        if self._interrupted:
            publish_stranded(self._store, Stream.VERDICTS, "verdicts", progress(self._store, self.name))
        self._interrupted = True
        asked = self._asked([manifest.batch_id for manifest in self._findings.poll()])
        manifests = self._runs.poll()
        runs = self._closed([manifest.batch_id for manifest in manifests])
        runs |= lookup.summaries(self._store, lookup.first_seen(self._store, asked.keys() - runs.keys()))
        if runs:
            self._decide(runs.values(), asked, manifests)
        self._findings.commit()
        self._runs.commit()
        self._interrupted = False
        # The sweep goes on only when every request to keep a trace has been seen.
        return self._findings.behind or self._sweep.advance(self._runs.reached) or self._runs.behind

    def _closed(self, batch_ids: list[str]) -> dict[str, Run]:
        if not batch_ids:
            return {}
        closed = f"SELECT * REPLACE ({_UNREAD}) FROM summaries WHERE {_IN_BATCHES} AND state != 'open'"
        revisions = self._store.select(Run, f"FROM ({closed})", {"ids": batch_ids})
        return {run.trace_id: run for run in sorted(revisions, key=lambda run: run.version)}

    def _asked(self, batch_ids: list[str]) -> Asked:
        asked: Asked = defaultdict(set)
        if not batch_ids:
            return asked
        for trace_id, examples, controls in self._store.rows(
            "SELECT trace_id, examples, controls FROM findings"
            f" WHERE {_IN_BATCHES} AND status != 'withdrawn'",
            {"ids": batch_ids},
        ):
            if trace_id:
                asked[trace_id].add(Reason.FINDING)
            for example in examples:
                asked[example].add(Reason.FINDING if trace_id else Reason.COHORT_EXAMPLE)
            for control in controls:
                asked[control].add(Reason.COHORT_CONTROL)
        self._add_pins(asked, _IN_BATCHES, batch_ids)
        return asked

    def _add_pins(self, asked: Asked, condition: str, ids: list[str]) -> None:
        pins = self._store.rows(f"SELECT trace_id, reason FROM pins WHERE {condition}", {"ids": ids})
        for trace_id, reason in pins:
            asked[trace_id].add(Reason(reason))

    def _decide(self, runs: Collection[Run], asked: Asked, manifests: list[Manifest]) -> None:
        self._learned.refresh(self._store)
        self._novelty.recall(self._store, self.name)
        earlier = self._earlier.of(runs, asked, manifests)
        # A pin may have come before its trace.
        for ids in in_chunks(run.trace_id for run in runs if run.trace_id not in earlier):
            self._add_pins(asked, "trace_id IN {ids:Array(String)}", ids)
        keys = {key for rule in self._judge.settings.rules for key in rule.attributes}
        attributes = read_attributes(self._store, runs, keys)

        verdicts = []
        for run in sorted(runs, key=lambda run: run.ended_at):
            trace_id, before = run.trace_id, earlier.get(run.trace_id)
            if before and before.run_version > run.version and trace_id not in asked:
                continue
            reasons = asked.get(trace_id, ())
            if verdict := self._judge.judge(run, before, reasons, attributes.get(trace_id, {})):
                verdicts.append(verdict)
        self._earlier.before_writing(verdicts)
        write_batch(self._store, Stream.VERDICTS, "verdicts", verdicts)
        self._earlier.after_writing(verdicts)
        for verdict in verdicts:
            if verdict.kept and not (verdict.trace_id in earlier and earlier[verdict.trace_id].kept):
                _KEPT.labels(verdict.reason.value).inc()
