"""Learns one agent's templates from its runs, and answers which variant each run has. It does no I/O.

A prompt that fits no template waits until a few sessions differ from a template in the same place. If they
are new, they get a template of their own. If such prompts were there all along, the place becomes a
placeholder.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Iterator
from itertools import islice

from fleetlens_analytics.variants import templates
from fleetlens_analytics.variants.catalogue import Catalogue, roles_number
from fleetlens_analytics.variants.edges import Edges
from fleetlens_analytics.variants.edits import (
    difference,
    differs_by_a_name,
    differs_in_words,
    edited,
    is_one_person,
    is_reworded,
    texts_of,
)
from fleetlens_analytics.variants.first_template import FIRST_SESSIONS, first_templates
from fleetlens_analytics.variants.samples import (
    SHARED_SESSIONS,
    HeldRun,
    Sample,
    evidence_of_change,
    one_per_session,
    only_new_tenants,
)
from fleetlens_analytics.variants.templates import learn, placeholder_values
from fleetlens_core.model.prompt import RunPrompts, Template

MAX_HELD_RUNS = 1500

_MAX_SESSIONS_REMEMBERED = 2000
_MAX_SESSION_RUNS = 500  # a session id on more runs is probably a constant, so each further run counts alone
_MAX_UNKNOWN_SAMPLES = 1000

_SAME_PLACE_SESSIONS = 8
# A value that was always there passes the first of these about once in a thousand tests.
_NEW_EVIDENCE = 7.0
_OLD_EVIDENCE = 1.5
_SESSIONS_TO_GIVE_UP = 16  # with evidence between the two after so many sessions, the prompt is not new
_YOUNG_SESSIONS = 100
_WEAK_TEMPLATE_CHARS = 40
_MIN_RESEMBLANCE = 0.3


class Learner:
    """Holds the agent's latest runs, because a run's answer can change when more is known."""

    def __init__(self, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        self.held_chars = 0
        self._known = catalogue.known
        self._runs: OrderedDict[str, HeldRun] = OrderedDict()
        self._to_answer: dict[str, HeldRun] = {}
        """The runs that have been added, or placed again, since `new_answers` was called."""
        self._session_runs: OrderedDict[str, int] = OrderedDict()
        self._unknown: list[Sample] = []
        self._edges: dict[str, Edges] = {}

    @property
    def is_empty(self) -> bool:
        """True if nothing has been learned that would need saving."""
        return not (self._known.templates or self.catalogue.changed)

    def session(self, session_id: str, trace_id: str) -> tuple[str, int]:
        """Count a run. Return the session that it counts for, and the agent's count of sessions."""
        runs = self._session_runs.pop(session_id, 0) + 1
        self._session_runs[session_id] = runs
        if len(self._session_runs) > _MAX_SESSIONS_REMEMBERED:
            self._session_runs.popitem(last=False)
        alone = not session_id or runs > _MAX_SESSION_RUNS
        self._known.sessions += alone or runs == 1
        return trace_id if alone else session_id, self._known.sessions

    def held(self, trace_id: str, ids: list[int]) -> HeldRun | None:
        run = self._runs.get(trace_id)
        return run if run and set(run.answer.ids) == set(ids) else None

    def add(self, run: HeldRun) -> None:
        self._release(run.trace_id)
        self._runs[run.trace_id] = self._to_answer[run.trace_id] = run
        self.held_chars += run.chars
        for sample in run.samples:
            self._place(sample)
        for sample in run.samples:
            if sample.template is None:
                self._decide(sample)
            elif found := self._edges_of(sample.template).addition(sample):
                old = sample.template
                if not is_one_person(old.text, found.text, found.samples, self._edges_of(old).samples):
                    self._add_template(found.text, old, found.samples, is_change=True)
        if run.answer.variant:  # the run is read again after a restart, and keeps its variant
            self._answer(run)
            run.decided_with = [sample.template for sample in run.samples]

    def new_answers(self) -> Iterator[HeldRun]:
        """Yield the runs whose answer has changed, and then release the oldest runs."""
        runs, self._to_answer = self._to_answer, {}
        for run in runs.values():
            current = [sample.template for sample in run.samples]
            if run.answer.answered and list(map(id, current)) == list(map(id, run.decided_with)):
                continue
            run.decided_with, answer = current, self._answer(run)
            if answer != run.answer:
                run.answer = answer
                yield run
        self.keep_latest(MAX_HELD_RUNS)

    def keep_latest(self, count: int | None = None) -> None:
        """Release the oldest runs: all but `count`, or else half of them."""
        count = len(self._runs) // 2 if count is None else count
        for trace_id in list(islice(self._runs, max(len(self._runs) - count, 0))):
            self._release(trace_id)

    def trace_ids(self) -> set[str]:
        """Return the traces whose erasure would matter."""
        return {*self._runs, *(each.witness for each in self._known.templates if each.witness)}

    def erase(self, trace_ids: Collection[str]) -> list[Template]:
        """Release these runs. Return the templates that lose their witness, and that no held run fits."""
        for trace_id in trace_ids:
            self._release(trace_id)
        samples = (sample for run in self._runs.values() for sample in run.samples)
        witnesses = {id(sample.template): sample.trace_id for sample in samples}
        for template in self._known.templates:
            template.witness = witnesses.get(id(template), template.witness)
        return [each for each in self._known.templates if each.witness in trace_ids]

    def remove(self, unwanted: Collection[Template]) -> None:
        for template in unwanted:
            self.catalogue.remove(template)
        if unwanted:
            self._place_all_again()

    def _release(self, trace_id: str) -> None:
        if run := self._runs.pop(trace_id, None):
            self.held_chars -= run.chars
            self._to_answer.pop(trace_id, None)
            for sample in run.samples:
                if sample.template and (edges := self._edges.get(sample.template.id)):
                    edges.remove(sample)
                elif sample in self._unknown:
                    self._unknown.remove(sample)

    def _answer(self, run: HeldRun) -> RunPrompts:
        answer = RunPrompts(ids=run.answer.ids, answered=True)
        current = {id(each) for each in self._known.templates}
        if run.samples and all(id(sample.template) in current for sample in run.samples):
            used = {sample.template.id: sample.template for sample in run.samples if sample.template}
            roles = {each.role for each in used.values()}
            if len(roles) == len(used):  # otherwise the prompt was changed during the run
                answer.variant = self.catalogue.variant_of(used.values(), run.started_at)
                answer.roles = roles_number(used.values())
        return answer

    def _edges_of(self, template: Template) -> Edges:
        if template.id not in self._edges:
            self._edges[template.id] = Edges(template.text)
        return self._edges[template.id]

    def _place(self, sample: Sample) -> None:
        """Find the most specific template that the sample fits. If there is none, let it wait."""
        sample.template = sample.nearest = sample.place = sample.edit = None
        for template in sorted(self._known.templates, key=lambda each: -len(each.text)):
            values = placeholder_values(template.text, sample.text)
            if values is None or any(map(templates.overflows, values, template.longest)):
                continue
            # A template with hardly any constant text also fits an edit of another role's prompt.
            is_weak = values and len(template.text) < _WEAK_TEMPLATE_CHARS
            if is_weak and (nearest := self._nearest(sample.text)) and nearest.role != template.role:
                break
            sample.template, template.witness = template, sample.trace_id
            self._edges_of(template).add(sample, values)
            return
        self._unknown.append(sample)
        del self._unknown[:-_MAX_UNKNOWN_SAMPLES]
        if not self._known.full and (nearest := self._nearest(sample.text)):
            sample.nearest = nearest
            sample.place, sample.edit = difference(nearest.text, sample.text)

    def _nearest(self, text: str) -> Template | None:
        found, best, best_score = templates.phrases(text), None, -float("inf")
        for template in self._known.templates:
            constant = templates.constant_phrases(template.text)
            kept, total = templates.chars_of(constant & found), templates.chars_of(constant)
            if kept > _MIN_RESEMBLANCE * total and 2 * kept - total > best_score:
                best, best_score = template, 2 * kept - total
        return best

    def _place_all_again(self) -> None:
        self._unknown, self._edges, self._to_answer = [], {}, dict(self._runs)
        for run in self._runs.values():
            for sample in run.samples:
                self._place(sample)

    def _decide(self, sample: Sample) -> None:
        """Make or widen a template, if enough sessions now differ in the way that this sample does."""
        if self._known.full:
            if self.catalogue.has_room():
                self._place_all_again()
            return
        if (old := sample.nearest) is None:
            self._start_role(sample)
            return
        same_place = [each for each in self._unknown if each.nearest is old and each.place == sample.place]
        by_edit: dict[Hashable, list[Sample]] = defaultdict(list)
        for each in one_per_session(same_place):
            by_edit[each.edit].append(each)
        same_edit = one_per_session(each for each in same_place if each.edit == sample.edit)
        group = one_per_session(same_place)
        is_only_other_wording = len(by_edit) == 1
        if sample.edit is not None and len(same_edit) >= SHARED_SESSIONS:
            # A place with many values may show one of them late, so judge the place from its first value.
            earlier_values = sum(each[0].clock < same_edit[0].clock for each in by_edit.values())
            self._judge(old, group if earlier_values > 1 else same_edit, is_only_other_wording)
        elif len(group) >= _SAME_PLACE_SESSIONS and (sample.edit is None or len(by_edit) > len(group) / 2):
            self._judge(old, group, is_only_other_wording)

    def _start_role(self, sample: Sample) -> None:
        unknown = [each for each in self._unknown if each.nearest is None]
        # Only a new session can make a difference.
        if any(each.session == sample.session and each.trace_id != sample.trace_id for each in unknown):
            return
        first, is_first = None, not self._known.templates
        for text, group in first_templates(unknown):
            is_new = not is_first and evidence_of_change(group, 1, self._known.sessions) >= _NEW_EVIDENCE
            self._add_template(text, first, group, is_change=is_new)
            first = group[0].template

    def _judge(self, old: Template, group: list[Sample], is_only_other_wording: bool) -> None:
        """Decide whether the group is another role, a new version of `old`, or a value of a placeholder."""
        evidence = evidence_of_change(group, old.born, self._known.sessions)
        is_new = evidence >= _NEW_EVIDENCE
        if 2 * sum(self._also_uses(each, old.role) for each in group) > len(group):
            if len(group) >= FIRST_SESSIONS:
                self._add_template(learn(texts_of(group)), None, group, is_change=is_new)
            return
        earlier = self._edges_of(old).samples
        tags = {each.tags for each in group}
        is_tagged = bool(earlier) and tags.isdisjoint(each.tags for each in earlier)
        # A young template still has placeholders to find. An old one should not gain any from a few trials.
        enough = len(group) >= _SAME_PLACE_SESSIONS or self._known.sessions - old.born < _YOUNG_SESSIONS
        is_old = (enough and evidence < _OLD_EVIDENCE) or len(group) >= _SESSIONS_TO_GIVE_UP
        if not (is_new or is_tagged or is_old):
            return
        text = edited(old.text, group, earlier)
        wider = learn([old.text, *texts_of(group)])
        # The role's other templates that differ from `old` only where the group does.
        siblings = [
            each
            for each in self._known.templates
            if each.role == old.role and each is not old and placeholder_values(wider, each.text) is not None
        ]
        if group[0].edit is None and not differs_in_words(old.text, text):
            is_version, siblings = False, []  # such as a full stop that had ended every passage so far
        elif is_tagged:
            is_version = True
        elif only_new_tenants(group, earlier):
            is_version, siblings = False, []
        elif siblings and all(differs_by_a_name(old.text, each) for each in (text, siblings[0].text)):
            is_version = False
        elif is_new:
            is_version = True
        else:
            siblings = [each for each in siblings if not each.is_change]
            is_version = is_only_other_wording and not siblings and is_reworded(old.text, text)
        if is_version and not is_tagged and is_one_person(old.text, text, group, earlier):
            return
        if is_version and text != old.text:
            self._add_template(text, old, group, is_change=is_new or is_tagged)
        else:
            self._widen([old, *([] if is_version else siblings)], wider, [*earlier, *group])

    def _also_uses(self, sample: Sample, role: str) -> bool:
        others = self._runs[sample.trace_id].samples
        return any(each.template and each.template.role == role for each in others)

    def _add_template(self, text: str, old: Template | None, group: list[Sample], *, is_change: bool) -> None:
        """Add a new version of `old`, or else the template of a new role."""
        if text not in {each.text for each in self._known.templates} and (
            added := self.catalogue.add_template(text, old, group[0].clock, is_change=is_change)
        ):
            added.witness = group[-1].trace_id
            added.longest = templates.longest_values(text, [each.text for each in group], old)
            self._place_all_again()
        self._stop_waiting(group)

    def _widen(self, merged: list[Template], text: str, samples: list[Sample]) -> None:
        """Give the oldest of the templates the wider text, and merge the others into it."""
        kept, *others = sorted(merged, key=lambda each: each.born)
        for other in others:
            self.catalogue.merge(other, kept)
        kept.longest = templates.longest_values(text, [each.text for each in samples], kept)
        kept.text = text
        self.catalogue.changed = True
        self._place_all_again()
        self._stop_waiting(samples)

    def _stop_waiting(self, samples: list[Sample]) -> None:
        """If these samples still fit nothing, do not repeat the same work for them at each new run."""
        done = set(samples)
        self._unknown = [each for each in self._unknown if each not in done]
