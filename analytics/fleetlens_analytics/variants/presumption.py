"""Tells the tracker the variants of the commonest prompts, so that it need not wait for each run's note.

A note makes the tracker assemble its run once more. With a *presumed* answer, the run's first summary already
has its variant. The job still checks every such run, and corrects it if necessary. Prompts that differ in
every session are never common, so their runs still wait for a note.
"""

from collections import OrderedDict
from collections.abc import Iterable

from fleetlens_core.model.prompt import COMMON_PROMPTS, CommonPrompts, RunPrompts, prompts_key
from fleetlens_core.queries.learned import learn, learned_in_topic
from fleetlens_core.store import Store

_MIN_RUNS = 20  # in a row with the same answer
_MAX_PER_AGENT = 20
_MAX_AGENTS = 2000
_MAX_COUNTED = 20_000


class Presumptions:
    """Holds what the tracker has been told, and counts the runs of the latest prompts."""

    def __init__(self) -> None:
        self._by_agent: dict[str, CommonPrompts] = {}
        self._counts: OrderedDict[tuple[object, ...], tuple[str, int, int]] = OrderedDict()
        self._unsaved: set[str] = set()

    def restore(self, store: Store) -> None:
        self._by_agent = learned_in_topic(store, COMMON_PROMPTS, CommonPrompts, _MAX_AGENTS)

    def count(self, agent: str, answers: Iterable[RunPrompts]) -> None:
        counts = self._counts
        for answer in answers:
            key = agent, *answer.ids
            variant, roles, runs = counts.pop(key, ("", 0, 0))
            runs = runs + 1 if (variant, roles) == (answer.variant, answer.roles) else 1
            counts[key] = answer.variant, answer.roles, runs
            if runs == 1 or runs % _MIN_RUNS == 0:
                self._update(agent, answer, is_common=runs > 1)
        while len(counts) > _MAX_COUNTED:
            counts.popitem(last=False)

    def save(self, store: Store) -> None:
        learn(store, COMMON_PROMPTS, {agent: self._by_agent[agent] for agent in self._unsaved})
        self._unsaved = set()

    def _update(self, agent: str, answer: RunPrompts, *, is_common: bool) -> None:
        told = self._by_agent.get(agent, {})
        if not (told or is_common):
            return
        key, value = prompts_key(answer.ids), (answer.variant, answer.roles)
        if told.get(key) == value:
            return
        if is_common and answer.variant and (agent in self._by_agent or len(self._by_agent) < _MAX_AGENTS):
            self._by_agent[agent] = dict([*told.items(), (key, value)][-_MAX_PER_AGENT:])
            self._unsaved.add(agent)
        elif told.pop(key, None):
            self._unsaved.add(agent)
