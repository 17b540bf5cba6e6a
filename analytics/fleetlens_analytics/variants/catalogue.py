"""Holds one agent's templates and variants, and says which variant a run's templates belong to."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator
from itertools import count

from xxhash import xxh3_64_hexdigest, xxh32_intdigest

from fleetlens_analytics.variants.edits import differences
from fleetlens_core.clock import DAY
from fleetlens_core.model.prompt import AgentVariants, Template, Variant
from fleetlens_core.settings.variants import VariantSettings

_ID_DIGITS = 8
_SPARE_TEMPLATES, _TEMPLATES_PER_VARIANT = 40, 2
_IDLE_BEFORE_FORGOTTEN = DAY
# Once this many runs in a row have shown one version of an optional prompt, the others count as out of use.
_RUNS_TO_TAKE_OVER = 20


class Catalogue:
    """One agent's templates and variants. Creating it adds it to `fleet`."""

    def __init__(self, known: AgentVariants, fleet: "Catalogues") -> None:
        self.known = known
        fleet.by_agent[known.agent] = self
        self.changed = False
        """True if a template or a variant has changed since the caller last reset this."""
        self._fleet = fleet
        self._ticks = count()
        self._certain: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_RUNS_TO_TAKE_OVER))
        """For each variant, the ticks of the latest runs that could belong to no other."""

    def add_template(self, text: str, old: Template | None, born: int, *, is_change: bool) -> Template | None:
        """Add a new version of `old`, or the first template of a new role. Return None at a limit."""
        templates = self.known.templates
        if not self.has_room():
            return None
        # A variant can have a template for each role, so the limit on variants does not limit the templates.
        if len(templates) >= _SPARE_TEMPLATES + _TEMPLATES_PER_VARIANT * len(self.known.variants):
            return None
        edit = xxh3_64_hexdigest(repr(differences(old.text, text)).encode()) if old else ""
        taken = {each.id for each in templates}
        same_edit = (each.id for each in self._fleet.templates() if edit and each.edit == edit)
        new_id = next((each for each in same_edit if each not in taken), None) or _new_id(text, taken)
        role = old.role if old else new_id
        added = Template(id=new_id, role=role, text=text, born=born, is_change=is_change, edit=edit)
        self.known.templates.append(added)
        self.changed = True
        return added

    def variant_of(self, templates: Collection[Template], at: int) -> str:
        """Return the id of the variant that has these templates, or "" if that cannot be known."""
        ids = {each.id for each in templates}
        covering = [each for each in self.known.variants if ids <= set(each.templates)]
        covering = [each for each in covering if len(each.templates) == len(ids)] or covering
        if len(covering) > 1:  # they differ in a prompt that this run did not use
            variant = self._only_one_in_use(covering)
        elif variant := covering[0] if covering else self._extend(templates) or self._add(templates, at):
            self._certain[variant.id].append(next(self._ticks))
        if variant is None:
            return ""
        variant.first_seen, variant.last_seen = min(variant.first_seen, at), max(variant.last_seen, at)
        return variant.id

    def merge(self, template: Template, into: Template) -> None:
        """Replace a template that was only a placeholder's value. Of two equal variants, the older stays."""
        distinct: dict[frozenset[str], Variant] = {}
        for variant in self.known.variants:
            variant.templates = [into.id if each == template.id else each for each in variant.templates]
            distinct.setdefault(frozenset(variant.templates), variant)
        self.known.variants = list(distinct.values())
        self.known.templates = [each for each in self.known.templates if each is not template]
        self.changed = True

    def forget(self, variant: Variant) -> None:
        """Remove a variant, and the templates that only it had."""
        self.known.variants.remove(variant)
        self._certain.pop(variant.id, None)
        unused = set(variant.templates).difference(*(each.templates for each in self.known.variants))
        self.known.templates = [each for each in self.known.templates if each.id not in unused]
        self.changed = True

    def remove(self, template: Template) -> None:
        """Remove a template and its variants. A variant that only loses an optional role keeps its id."""
        known = self.known
        known.templates = [each for each in known.templates if each is not template]
        has_other_version = any(each.role == template.role for each in known.templates)
        for variant in [each for each in known.variants if template.id in each.templates]:
            variant.templates.remove(template.id)
            is_repeat = sum(set(each.templates) == set(variant.templates) for each in known.variants) > 1
            if has_other_version or is_repeat or not variant.templates:
                known.variants = [each for each in known.variants if each is not variant]
                self._certain.pop(variant.id, None)
        self.changed = True

    def has_room(self) -> bool:
        """Return True if another variant may be added."""
        full = not self._fleet.make_room(self)
        self.changed |= full != self.known.full
        self.known.full = full
        return not full

    def _only_one_in_use(self, variants: list[Variant]) -> Variant | None:
        *others, latest = sorted(variants, key=self._last_certain)
        ticks, others_until = self._certain[latest.id], max(map(self._last_certain, others))
        return latest if len(ticks) == _RUNS_TO_TAKE_OVER and ticks[0] > others_until else None

    def _last_certain(self, variant: Variant) -> int:
        return max(self._certain[variant.id], default=-1)

    def _extend(self, templates: Collection[Template]) -> Variant | None:
        """Add to a variant the roles that its runs had not yet used. A newly introduced role is a change."""
        for variant in sorted(self.known.variants, key=lambda each: -each.last_seen):
            missing = [each for each in templates if each.id not in variant.templates]
            roles = {each.role for each in self.known.templates_of(variant)}
            fits = not any(
                each.role in roles or (each.is_change and each.role == each.id) for each in missing
            )
            if fits and len(missing) < len(templates):
                variant.templates = sorted([*variant.templates, *(each.id for each in missing)])
                self.changed = True
                return variant
        return None

    def _add(self, templates: Collection[Template], at: int) -> Variant | None:
        if not self.has_room():
            return None
        ids, roles = sorted(each.id for each in templates), {each.role for each in templates}

        def likeness(other: Variant) -> tuple[int, int]:
            own = self.known.templates_of(other)
            return sum((each.id in ids) + (each.role in roles) for each in own), other.last_seen

        previous = max(self.known.variants, key=likeness, default=None)
        is_edit = previous and (likeness(previous)[0] or any(each.is_change for each in templates))
        variant = Variant(
            id=_new_id(" ".join(ids), {each.id for each in self.known.variants}),
            templates=ids,
            previous=previous.id if previous and is_edit else "",
            first_seen=at,
            last_seen=at,
        )
        self.known.variants.append(variant)
        self.changed = True
        return variant


class Catalogues:
    """Every agent's catalogue, and the limits on their variants."""

    def __init__(self, settings: VariantSettings) -> None:
        self.by_agent: dict[str, Catalogue] = {}
        self.latest_run_at = 0
        self._settings = settings

    def templates(self) -> Iterator[Template]:
        return (each for catalogue in self.by_agent.values() for each in catalogue.known.templates)

    def make_room(self, catalogue: Catalogue) -> bool:
        """Return True if one more variant fits the limits, after forgetting an idle one if necessary."""
        candidates = [catalogue]
        if len(catalogue.known.variants) < self._settings.max_per_agent:
            candidates = list(self.by_agent.values())
            if sum(len(each.known.variants) for each in candidates) < self._settings.max_total:
                return True
        variants = ((each, variant) for each in candidates for variant in each.known.variants)
        owner, oldest = min(variants, key=lambda pair: pair[1].last_seen)
        if oldest.last_seen > self.latest_run_at - _IDLE_BEFORE_FORGOTTEN:
            return False
        owner.forget(oldest)
        return True


def roles_number(templates: Iterable[Template]) -> int:
    """Return `RunPrompts.roles` for a run that used these templates."""
    return xxh32_intdigest("".join(sorted(each.role for each in templates)).encode()) or 1


def _new_id(text: str, taken: set[str]) -> str:
    ids = (xxh3_64_hexdigest(text.encode(), seed)[:_ID_DIGITS] for seed in count())
    return next(each for each in ids if each not in taken)
