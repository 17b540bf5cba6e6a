"""The sentences of an explanation. They hold names and numbers, and never content, so alerts can use them."""

from collections.abc import Mapping, Sequence

from fleetlens_analytics.cohorts.wording import capitalised, cohort_words
from fleetlens_analytics.explanations.report import Cause, Count, FixState, Group, PromptDiff, TraitKind
from fleetlens_analytics.explanations.traits import MODEL_CALL, REPEATS
from fleetlens_core.clock import to_datetime
from fleetlens_core.model.prompt import PROMPT_VARIANT
from fleetlens_core.model.symptom import description
from fleetlens_core.queries.summaries.bad_runs import UsedValue
from fleetlens_core.text import plural

_REPLY_FAULTS = {"truncated": "a reply is cut off", "malformed": "a reply cannot be parsed"}
_OF_STEPS = (
    TraitKind.ERROR,
    TraitKind.RESULT,
    TraitKind.MISSING_STEP,
    TraitKind.STEP,
    TraitKind.REPEATED_STEP,
)
_MAX_WORDS_IN_NAME = 3  # as in `POST /orders` or `invoke_agent Contract Reviewer`
_FIX_STATES = {
    FixState.PARTLY_WORKED: "Partly fixed",
    FixState.WORKED: "Back to normal",
    FixState.NOT_WORKED: "Not fixed",
    FixState.TOO_EARLY: "Too early to tell",
}


def release(value: UsedValue, previous: str | None, diff: PromptDiff | None) -> str:
    at = f"at {to_datetime(value.first_seen):%Y-%m-%d %H:%M} UTC"
    if value.dimension == PROMPT_VARIANT and diff:
        size = f"{plural(diff.sentences_removed, 'sentence')} removed, {diff.sentences_added} added"
        return f"The prompt of {value.agent} changed {at}: {size}."
    replaced = f", after {previous}" if previous else ""
    return (
        f"{capitalised(cohort_words({value.dimension: value.value}))} reached {value.agent} {at}{replaced}."
    )


def left_out(kind: TraitKind, name: str | None, value: str | None) -> str | None:
    """Return a step's name or an error's type that `trait` omits, because a sentence may be content."""
    names = (name, value if kind is TraitKind.ERROR else None) if kind in _OF_STEPS else ()
    return next((each for each in names if each and _is_sentence(each)), None)


def _is_sentence(name: str) -> bool:
    return len(name.split()) > _MAX_WORDS_IN_NAME


def trait(kind: TraitKind, name: str | None, value: str | None) -> str:
    if kind in _OF_STEPS:
        name = "(long name left out)" if name and _is_sentence(name) else name
        value = None if kind is TraitKind.ERROR and value and _is_sentence(value) else value
    match kind:
        case TraitKind.ERROR:
            return f"{'A model call' if name == MODEL_CALL else name} fails" + (
                f" with {value}" if value else ""
            )
        case TraitKind.RESULT if value:
            return f"The result of {name} {'is' if value == 'empty' else 'reports'} {value}"
        case TraitKind.RESULT:
            return f"{name} returns one fixed result" if name else "Several tools return one fixed result"
        case TraitKind.SYMPTOM:
            return capitalised(_REPLY_FAULTS.get(name or "") or description(name or ""))
        case TraitKind.FINDING:
            return f"The run has a {(name or '').replace('_', ' ')} finding"
        case TraitKind.MISSING_STEP:
            return f"The usual step {name} is missing"
        case TraitKind.STEP:
            return f"The run has the step {name}"
        case TraitKind.REPEATED_STEP:
            return f"{name} is called {REPEATS} times or more"
        case TraitKind.DIMENSION:
            return f"The {(name or '').replace('_', ' ')} is {value}"
    return f"The attribute {name} has one particular value"


def _out_of(count: Count, noun: str) -> str:
    return f"{count.runs:,} of {plural(count.out_of, noun)}"


def shared(causes: Sequence[Cause], tried: int, *, examined: int, bad_runs: int) -> str:
    if not causes:
        return (
            f"Nothing stands out. None of the {tried:,} traits tried in {plural(examined, 'bad run')}"
            " explains the loss, so the cause may not show in the traces."
        )
    top = causes[0]
    sampled = f" (a sample of the {bad_runs:,})" if top.bad.out_of < bad_runs else ""
    size = (
        "Nearly all the affected runs have this, so its part in the loss cannot be measured."
        if top.share_of_loss is None
        else f"This explains about {top.share_of_loss:.0%} of the loss."
    )
    counts = f"{_out_of(top.bad, 'bad run')}{sampled}, against {_out_of(top.healthy, 'healthy run')}"
    return f"{top.summary}: {counts}. {size}"


def affected(bad_runs: int, groups: Mapping[str, Group]) -> str:
    counts = [
        ("at least " if group.bad_runs_without else "") + plural(group.count, name.removesuffix("s"))
        for name, group in groups.items()
        if group.count
    ]
    return plural(bad_runs, "bad run") + (f": {', '.join(counts)}." if counts else ".")


def not_reached(runs: int, bad: int) -> str:
    return f"But {bad:,} of {plural(runs, 'run')} without that release still went badly."


def fix(state: FixState, since: str, runs: int, bad: int, expected: float | None) -> str:
    if not runs:
        return f"{_FIX_STATES[state]}: no run has been measured since {since}."
    usual = (
        "There are no earlier runs to compare with"
        if expected is None
        else f"About {expected:,.0f} would be usual"
    )
    return f"{_FIX_STATES[state]}: {bad:,} of {plural(runs, 'run')} went badly since {since}. {usual}."
