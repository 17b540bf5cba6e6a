"""The job that gives each run its prompt variant."""

from collections.abc import Sequence

import msgspec
from prometheus_client import Counter

from fleetlens_analytics.variants.catalogue import Catalogue, Catalogues
from fleetlens_analytics.variants.erasure import forget_erased
from fleetlens_analytics.variants.learner import MAX_HELD_RUNS, Learner
from fleetlens_analytics.variants.samples import HeldRun, Sample
from fleetlens_core.clock import MINUTE, nanoseconds
from fleetlens_core.model.note import VARIANT, Note
from fleetlens_core.model.owners import together
from fleetlens_core.model.prompt import AgentVariants, is_plain_text
from fleetlens_core.queries import prompts
from fleetlens_core.queries.notes import publish_notes
from fleetlens_core.queries.summaries import prompt_runs
from fleetlens_core.queries.summaries.prompt_runs import PromptRun
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store, in_chunks
from fleetlens_core.store.feeds import TRACKER, Feed, Stream, TableFeed, progress

# The dimensions by which a user can name a prompt. Not every release does: a model names no prompt.
_TAGS = ("prompt_name", "prompt_version", "agent_version", "service_version", "commit")
_MAX_HELD_CHARS = 100_000_000
_MAX_AGENTS_WITHOUT_TEMPLATES = 1000
_RUNS_PER_STEP = 500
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

    def __init__(self, settings: Settings, store: Store) -> None:
        self._settings = settings.prompt_variants
        self._keep_prompts = nanoseconds(settings.sampling.hot_window)
        self._keeps_text = settings.redaction.store_content
        self._store = store
        self._erasures = TableFeed(store, "erasures")
        self._to_purge: set[str] = set()
        """The agents whose stored rows may have text that must go."""
        self._feed = Feed(store, Stream.RUNS, self.name)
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
            self._answer(prompt_runs.unanswered_in_batches(self._store, batches.ids))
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
        for known in stored:
            if not self._keeps_text and (
                plain := [each for each in known.templates if is_plain_text(each.text)]
            ):
                self._learners[known.agent].remove(plain)
                self._to_purge.add(known.agent)
        since = store.now() - self._keep_prompts
        runs = prompt_runs.latest_answered(store, since, MAX_HELD_RUNS, _MAX_RUNS_READ_AGAIN)
        for known in stored:  # these sessions are about to be counted again
            again = {run.session_id or run.trace_id for run in runs if run.agent == known.agent}
            known.sessions = max(known.sessions - len(again), 0)
        self._answer(runs)

    def _remove_text(self) -> None:
        if self._erasures.poll():
            self._to_purge |= forget_erased(self._store, self._learners)
        if self._to_purge:
            self._save(self._to_purge & self._learners.keys())
        for agent in list(self._to_purge):
            prompts.delete_replaced_variants(self._store, agent)
            self._to_purge.remove(agent)
        self._erasures.commit()

    def _answer(self, runs: Sequence[PromptRun]) -> None:
        """Learn from the runs in order of start. Then write every answer that is new or has changed."""
        notes: dict[str, Note] = {}
        for chunk in in_chunks(sorted(runs, key=lambda run: (run.started_at, run.trace_id)), _RUNS_PER_STEP):
            agents = self._learn(chunk)
            for agent in agents:
                learner = self._learners[agent]
                for run in learner.new_answers():
                    value = msgspec.to_builtins(run.answer)
                    notes[run.trace_id] = Note(trace_id=run.trace_id, kind=VARIANT, value=value)
                    _UNKNOWN.inc(learner.catalogue.known.full and not run.answer.variant)
            self._unsaved |= agents
            self._limit_memory()
        # Save the variants first, so that no run names one that a restart would lose.
        self._save(
            {agent for agent, each in self._learners.items() if each.catalogue.changed} if runs else set()
        )
        if notes:
            publish_notes(self._store, list(notes.values()))

    def _learn(self, runs: Sequence[PromptRun]) -> set[str]:
        """Pass the runs that are new to their agents' learners, and return those agents."""
        runs = [
            run for run in runs if not self._learner(run.agent).holds(run.trace_id, run.details.prompts.ids)
        ]
        if not runs:
            return set()
        ids = {each for run in runs for each in run.details.prompts.ids}
        first, last = min(run.first_batch for run in runs), max(run.last_batch for run in runs)
        texts = prompts.prompt_texts(self._store, ids, first, last)
        if not self._keeps_text:  # prompts from before content was switched off
            texts = {each: text for each, text in texts.items() if not is_plain_text(text)}
        for run in runs:
            learner, asked = self._learner(run.agent), run.details.prompts
            _add_owners(learner, run)
            held = HeldRun(run.trace_id, min(run.started_at, self._store.clock.now()), asked)
            self._catalogues.latest_run_at = max(self._catalogues.latest_run_at, held.started_at)
            session, clock = learner.session(run.session_id, run.trace_id)
            if all(each in texts for each in asked.ids):
                tags, tenant = (
                    tuple(run.dimensions.get(name, "") for name in _TAGS),
                    run.dimensions.get("tenant", ""),
                )
                own = dict.fromkeys(texts[each] for each in asked.ids)
                held.samples = [Sample(text, session, clock, run.trace_id, tags, tenant) for text in own]
            learner.add(held)
        return {run.agent for run in runs}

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
    is_first = not (known.sessions or known.templates or known.owners)
    owners = run.owners if is_first else together(known.owners, run.owners)
    if known.templates and owners != known.owners:
        learner.catalogue.changed = True
    known.owners = owners
