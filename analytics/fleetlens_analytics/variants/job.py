"""The job that gives each run its prompt variant."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace
from prometheus_client import Counter

from fleetlens_analytics.new_runs.memory import HandledRows
from fleetlens_analytics.new_runs.reader import RunReader, latest_revisions
from fleetlens_analytics.variants.catalogue import Catalogue, Catalogues
from fleetlens_analytics.variants.erasure import forget_erased
from fleetlens_analytics.variants.learner import MAX_HELD_RUNS, Learner
from fleetlens_analytics.variants.presumption import Presumptions
from fleetlens_analytics.variants.questions import PromptRun, prompt_runs_in, to_answer
from fleetlens_analytics.variants.samples import HeldRun, Sample
from fleetlens_core.clock import MINUTE, nanoseconds
from fleetlens_core.model.note import VARIANT, Note
from fleetlens_core.model.owners import Owners, together
from fleetlens_core.model.prompt import AgentVariants, RunPrompts, is_plain_text
from fleetlens_core.queries import prompts
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries import prompt_runs
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import TRACKER, TableFeed, progress

_MAX_HELD_CHARS = 100_000_000
_MAX_AGENTS_WITHOUT_TEMPLATES = 1000
_RUNS_PER_STEP = 500
_MIN_TEXTS_KEPT = 200
_MAX_RUNS_READ_AGAIN = 10_000
_HOUSEKEEPING_EVERY = 10 * MINUTE

_UNKNOWN = Counter(
    "fleetlens_prompt_variant_limit_runs", "Runs that got no prompt variant because of a limit."
)


class PromptVariants:
    """Reads run summaries and their prompts. It writes a note with each run's variant, and each agent's
    templates and variants. It also drops the prompts that have left the hot window.

    In memory it holds every template, and the prompts of each agent's latest runs. After a restart, or a tick
    that failed, it reads both again.
    """

    name = "variants"
    interval = 2.0

    def __init__(self, settings: Settings, store: Store, reader: RunReader | None = None) -> None:
        self._settings = settings.prompt_variants
        self._keep_prompts = nanoseconds(settings.sampling.hot_window)
        self._keeps_text = settings.redaction.store_content
        self._store = store
        self._erasures = TableFeed(store, "erasures")
        self._to_purge: set[str] = set()
        """The agents whose stored rows may have text that must go."""
        self._feed = (reader or RunReader(store)).feed(self.name, to_answer)
        self._handled = HandledRows()
        self._presumptions = Presumptions()
        self._texts: dict[int, str] = {}
        """The prompts that were read last. Most agents use the same ones again."""
        self._catalogues = Catalogues(self._settings)
        self._learners: dict[str, Learner] = {}
        self._restored = False
        self._unsaved: set[str] = set()
        """The agents whose counts and times have changed. Those are saved only now and then."""
        self._housekeeping_at = 0

    def tick(self) -> bool:
        restored, self._restored = self._restored, False
        if not restored:
            self._restore()
        self._remove_text()
        if batches := self._feed.poll():
            rows = self._handled.leave_out(latest_revisions(self._feed.rows(batches)))
            self._answer(prompt_runs_in(rows))
            self._handled.add(rows, self._store.clock.now())
        if not self._feed.behind and self._store.clock.now() >= self._housekeeping_at:
            self._save(self._unsaved)
            if not self._store.temporary:
                prompts.drop_prompts_before(self._store, progress(self._store, TRACKER) - self._keep_prompts)
            self._housekeeping_at = self._store.clock.now() + _HOUSEKEEPING_EVERY
        self._feed.commit()
        self._restored = True
        return self._feed.behind

    def _restore(self) -> None:
        store, self._unsaved = self._store, set()
        self._catalogues = Catalogues(self._settings)
        stored = prompts.all_variants(store)
        self._learners = {each.agent: Learner(Catalogue(each, self._catalogues)) for each in stored}
        self._erasures = TableFeed(store, "erasures")
        self._presumptions = Presumptions()
        self._presumptions.restore(store)
        for known in stored:
            if not self._keeps_text and (
                plain := [each for each in known.templates if is_plain_text(each.text)]
            ):
                self._learners[known.agent].remove(plain)
                self._to_purge.add(known.agent)
        since = store.now() - self._keep_prompts
        runs = prompt_runs_in(prompt_runs.latest_answered(store, since, MAX_HELD_RUNS, _MAX_RUNS_READ_AGAIN))
        for known in stored:  # these sessions are about to be counted again
            again = {run.session_id or run.trace_id for run in runs if run.agent == known.agent}
            known.sessions = max(known.sessions - len(again), 0)
        self._answer(runs, read_again=True)

    def _remove_text(self) -> None:
        if self._erasures.poll():
            self._texts = {}
            self._to_purge |= forget_erased(self._store, self._learners)
        if self._to_purge:
            self._save(self._to_purge & self._learners.keys())
        for agent in list(self._to_purge):
            prompts.delete_replaced_variants(self._store, agent)
            self._to_purge.remove(agent)
        self._erasures.commit()

    def _answer(self, runs: Sequence[PromptRun], *, read_again: bool = False) -> None:
        """Learn from the runs, which are in order of start. Then write each new or changed answer."""
        answers: dict[str, RunPrompts] = {}
        for chunk in in_chunks(runs, _RUNS_PER_STEP):
            new = []
            for run in chunk:
                if not (held := self._learner(run.agent).held(run.trace_id, run.prompts.ids)):
                    new.append(run)
                elif held.presumed:  # the tracker may since have presumed something else, or nothing
                    answers[run.trace_id] = held.answer
            agents = self._learn(new, read_again=read_again)
            for agent in agents:
                learner = self._learners[agent]
                changed = {run.trace_id: run.answer for run in learner.new_answers()}
                self._presumptions.count(agent, changed.values())
                _UNKNOWN.inc(
                    learner.catalogue.known.full and sum(not each.variant for each in changed.values())
                )
                answers |= changed
            self._unsaved |= agents
            self._limit_memory()
        # Save the variants first, so that no run names one that a restart would lose.
        self._save(
            {agent for agent, each in self._learners.items() if each.catalogue.changed} if runs else set()
        )
        self._write_notes(answers, {run.trace_id: run.prompts for run in runs if run.prompts.presumed})
        # A presumed run reaches the scan and the drift job a round sooner. In `analyze` a round is minutes of
        # spans, so that would change the dates and evidence that earlier releases gave for the same files.
        if not self._store.temporary:
            self._presumptions.save(self._store)

    def _write_notes(self, answers: Mapping[str, RunPrompts], presumed: Mapping[str, RunPrompts]) -> None:
        """A run that shows the right answer needs no revision. Its note is for when it is revised much later,
        and the tracker may presume something else."""
        published: list[Note] = []
        quiet: list[Note] = []
        for trace_id, answer in answers.items():
            shown = presumed.get(trace_id)
            is_shown = shown and (shown.variant, shown.roles) == (answer.variant, answer.roles)
            note = Note(trace_id=trace_id, kind=VARIANT, value=msgspec.to_builtins(answer))
            (quiet if is_shown else published).append(note)
        publish_notes(self._store, published, quiet)

    def _learn(self, runs: Sequence[PromptRun], *, read_again: bool) -> set[str]:
        """Pass new runs to their agents' learners, and return those agents."""
        if not runs:
            return set()
        texts, now = self._read_texts(runs), self._store.clock.now()
        for run in runs:
            learner, asked = self._learners[run.agent], run.prompts
            _add_owners(learner, run)
            held = HeldRun(run.trace_id, min(run.started_at, now), asked, presumed=asked.presumed)
            if asked.presumed:
                held.answer = replace(asked, presumed=False) if read_again else RunPrompts(ids=asked.ids)
            self._catalogues.latest_run_at = max(self._catalogues.latest_run_at, held.started_at)
            session, clock = learner.session(run.session_id, run.trace_id)
            own = dict.fromkeys(map(texts.get, asked.ids))
            if None not in own:
                held.samples = [
                    Sample(text or "", session, clock, run.trace_id, run.tags, run.tenant) for text in own
                ]
            learner.add(held)
        return {run.agent for run in runs}

    def _read_texts(self, runs: Sequence[PromptRun]) -> dict[int, str]:
        ids = {each for run in runs for each in run.prompts.ids}
        texts = {each: self._texts[each] for each in ids & self._texts.keys()}
        if missing := ids - texts.keys():
            first, last = min(run.first_batch for run in runs), max(run.last_batch for run in runs)
            found = prompts.prompt_texts(self._store, missing, first, last)
            # Prompts may have been stored before content was switched off.
            texts |= {
                each: text for each, text in found.items() if self._keeps_text or not is_plain_text(text)
            }
            self._texts = texts | (self._texts if len(self._texts) < _MIN_TEXTS_KEPT else {})
        return texts

    def _learner(self, agent: str) -> Learner:
        if agent not in self._learners:
            self._learners[agent] = Learner(Catalogue(AgentVariants(agent=agent), self._catalogues))
        return self._learners[agent]

    def _limit_memory(self) -> None:
        learners = self._learners
        while sum(each.held_chars for each in learners.values()) > _MAX_HELD_CHARS:
            max(learners.values(), key=lambda each: each.held_chars).keep_latest()
        # An id in agents' names makes an agent of every run.
        empty = [agent for agent, each in learners.items() if each.is_empty]
        for agent in empty[:-_MAX_AGENTS_WITHOUT_TEMPLATES]:
            del learners[agent], self._catalogues.by_agent[agent]
            self._unsaved.discard(agent)

    def _save(self, agents: set[str]) -> None:
        catalogues = [
            self._learners[agent].catalogue for agent in agents if not self._learners[agent].is_empty
        ]
        for each in catalogues:
            each.known.version = max(each.known.version + 1, self._store.clock.now())
            each.changed = False
        prompts.save_variants(self._store, [each.known for each in catalogues])
        self._unsaved = self._unsaved - agents


def _add_owners(learner: Learner, run: PromptRun) -> None:
    known = learner.catalogue.known
    # The usual case, and much quicker than `together`.
    if known.owners and _adds_nothing(run.owners, known.owners):
        return
    is_first = not (known.sessions or known.templates or known.owners)
    owners = run.owners if is_first else together(known.owners, run.owners)
    if known.templates and owners != known.owners:
        learner.catalogue.changed = True
    known.owners = owners


def _adds_nothing(owners: Owners, known: Owners) -> bool:
    for name, values in known.items():
        own = owners.get(name)
        if not own or len(own) > 1 or own[0] not in values:
            return False
    return True
