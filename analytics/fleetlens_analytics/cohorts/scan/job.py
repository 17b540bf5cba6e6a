"""The job that connects the scanner to the store."""

from functools import partial

import polars as pl

from fleetlens_analytics.cohorts.frames import DIMENSION, KNOWN, map_columns, metric_columns, score_columns
from fleetlens_analytics.cohorts.judged import of_current_graders, weight_columns
from fleetlens_analytics.cohorts.metrics import scanned_metrics
from fleetlens_analytics.cohorts.scan.prompt_variants import ROLES, UNANSWERED, WaitingRuns
from fleetlens_analytics.cohorts.scan.scanner import Scanner
from fleetlens_analytics.cohorts.score_units import score_unit
from fleetlens_analytics.new_runs.reader import RunReader
from fleetlens_analytics.variants.changes import add_prompt_change, with_outdated_text
from fleetlens_core.model.finding import Finding, FindingStatus
from fleetlens_core.queries import acceptances, prompts
from fleetlens_core.queries.findings import cohort_scan_findings, findings_by_key, publish_findings
from fleetlens_core.queries.summaries import cohort_runs, prompt_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import TableFeed, progress

_MAX_RESTORED_FINDINGS = 5_000


class CohortScan:
    """Reads closed runs and operators' acceptances, and writes cohort findings.

    It holds a `Scanner` in memory, with up to `cohorts.history_runs` runs. Only the findings are saved. After
    a restart, or a tick that failed part way, the scanner is rebuilt from the findings and the stored runs.
    A run that is read again is recognised by its trace id, so it counts once.
    """

    name = "cohorts"
    interval = 15.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._settings = settings.cohorts
        self._judges = settings.judges
        self._symptoms = settings.symptoms
        self._unit_of = partial(score_unit, settings=settings)
        self._shows_prompts = settings.redaction.store_content
        self._store = store
        self._metrics = scanned_metrics(settings)
        self._metrics |= {UNANSWERED: prompt_runs.UNANSWERED, ROLES: prompt_runs.ROLES}
        self._waiting = WaitingRuns()
        self._reader = reader or RunReader(store)
        self._feed = self._reader.feed(self.name)  # the metrics are SQL, so the scan has its own statement
        self._templates = TableFeed(store, "prompt_variants")
        self._scanner: Scanner | None = None
        self._unwritten: dict[str, Finding] = {}
        self._active_ids: set[str] = set()
        self._version = 0

    def tick(self) -> bool:
        store = self._store
        scanner = self._scanner or self._restore()
        new = None
        if batches := self._feed.poll():
            rows = cohort_runs.in_batches(store, batches.ids, self._metrics)
            new = None if rows.is_empty() else _to_frame(of_current_graders(rows, self._judges))
        if not (runs := self._waiting.pass_on(new, store.clock.now())).is_empty():
            self._scanner = None  # if `observe` fails, the next tick rebuilds the scanner
            self._queue(scanner.observe(runs, store.now()))
        self._scanner = scanner
        self._write()
        self._feed.commit(durable_until=self._waiting.durable_until)
        self._apply_acceptances(scanner)
        self._remove_old_prompt_text()
        return self._feed.behind

    def _restore(self) -> Scanner:
        store = self._store
        stored = cohort_scan_findings(store, _MAX_RESTORED_FINDINGS)
        scanner = Scanner(self._settings, reversed(stored), self._judges, self._symptoms, self._unit_of)
        self._active_ids = {finding.id for finding in stored if finding.status is FindingStatus.ACTIVE}
        self._version = max((finding.version for finding in stored), default=0)
        self._queue(scanner.end_findings_of_other_graders(store.now()))
        self._feed = self._reader.feed(self.name)
        self._waiting = WaitingRuns()
        if position := progress(store, self.name):
            max_runs = self._settings.history_runs * 3 // 4
            rows = cohort_runs.closed_before(store, position, max_runs, self._metrics)
            # The feed brings the later rows again. They may have been waiting, and so not yet checked.
            if (
                not rows.is_empty()
                and not (rows := rows.filter(pl.col("inserted_at") <= position)).is_empty()
            ):
                runs = _to_frame(of_current_graders(rows, self._judges))
                self._queue(scanner.restore(runs.drop(UNANSWERED, "inserted_at"), store.now()))
        self._scanner = scanner
        return scanner

    def _apply_acceptances(self, scanner: Scanner) -> None:
        for finding_id in acceptances.accepted_among(self._store, self._active_ids):
            self._queue(scanner.accept(finding_id, self._store.clock.now()))
        self._write()

    def _remove_old_prompt_text(self) -> None:
        """A diff must not keep text that has left the templates, as it does in an erasure."""
        store = self._store
        if not self._templates.poll():
            return
        stored = prompts.findings_with_prompt_text(store, _MAX_RESTORED_FINDINGS)
        if ids := with_outdated_text(store, stored, with_text=self._shows_prompts):
            self._queue(findings_by_key(store, [("", each) for each in ids]))
            self._write()
            prompts.delete_replaced_findings(store, ids, self._version)
        self._templates.commit()

    def _queue(self, changed: list[Finding]) -> None:
        """Hold findings until they are written, so that a failed insert is retried at the next tick."""
        for finding in changed:
            self._unwritten[finding.id] = finding
            if finding.status is FindingStatus.ACTIVE:
                self._active_ids.add(finding.id)
            else:
                self._active_ids.discard(finding.id)

    def _write(self) -> None:
        if not self._unwritten:
            return
        self._version = max(self._version + 1, self._store.clock.now())
        for finding in self._unwritten.values():
            add_prompt_change(self._store, finding, with_text=self._shows_prompts)
            finding.version = self._version
        publish_findings(self._store, list(self._unwritten.values()))
        self._unwritten = {}


def _to_frame(rows: pl.DataFrame) -> pl.DataFrame:
    """Convert stored rows to the frame that `frames.py` describes, keeping the latest version of each run."""
    rows = rows.sort("version").unique("trace_id", keep="last", maintain_order=True)
    # A run cannot end after it arrived. If the sender's clock is ahead, move the run back to its arrival.
    ahead = (pl.col("ended_at") - pl.col("last_seen")).clip(lower_bound=0)
    rows = rows.with_columns(pl.col("started_at", "ended_at", "scored_at") - ahead)
    scores = score_columns(rows)
    scored_at = pl.min_horizontal("scored_at", "inserted_at")
    runs = rows.select(
        "trace_id",
        "session_id",
        pl.min_horizontal("started_at", "ended_at").alias("started_at"),
        "ended_at",
        "inserted_at",
        *metric_columns(rows),
        *map_columns(rows, "dimension", DIMENSION),
        *scores,
        *weight_columns(rows),
        *(scored_at.alias(KNOWN + score.name) for score in scores),
    )
    if not runs[ROLES].is_not_null().any():
        return runs.drop(ROLES)
    return runs.with_columns(pl.col(ROLES).cast(pl.String)).rename({ROLES: DIMENSION + ROLES})
