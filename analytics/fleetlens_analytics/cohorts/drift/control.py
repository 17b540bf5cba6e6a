"""Chooses a release's control, and the strata within which their runs are alike."""

from collections import Counter
from dataclasses import dataclass

import polars as pl

from fleetlens_analytics.cohorts.drift.behaviour import MIN_SESSIONS
from fleetlens_analytics.cohorts.frames import DIMENSION, map_columns
from fleetlens_analytics.cohorts.releases import MIN_EVIDENCE_OF_NEW, evidence_of_new, is_release_dimension
from fleetlens_core.model.prompt import PROMPT_VARIANT
from fleetlens_core.settings.analytics import CohortSettings

_ALWAYS_MATCHED = tuple(DIMENSION + name for name in ("tenant", "task_category", "environment"))


@dataclass(frozen=True)
class Comparison:
    runs: pl.DataFrame
    """Both sides, in the form that `what_moved` takes."""
    control: str
    came_with: dict[str, str]
    """The values of other release dimensions that most of the release's runs have and the control lacks."""
    control_variants: list[str]


def with_control(
    rows: pl.DataFrame, dimension: str, value: str, onset: int, settings: CohortSettings
) -> Comparison | None:
    """Return None if the value is not clearly new, or if no earlier value has enough runs."""
    runs = rows.with_columns(each.fill_null("") for each in map_columns(rows, "dimension", DIMENSION))
    column = DIMENSION + dimension
    if column not in runs.columns:
        return None
    is_new, is_earlier = pl.col(column) == value, pl.col("started_at") < onset
    new, earlier = runs.filter(is_new), runs.filter(is_earlier)
    sessions = new.select(_first_stated("session_id", "trace_id")).n_unique()
    sessions = len(new) if sessions == 1 else sessions  # a constant id
    if new.is_empty() or evidence_of_new(sessions, len(earlier), len(runs)) <= MIN_EVIDENCE_OF_NEW:
        return None
    control = _replaced(earlier[column], runs.filter(~is_new & ~is_earlier)[column])
    if control is None:
        return None
    old = runs.filter(pl.col(column) == control)

    others = [name for name in runs.columns if name.startswith(DIMENSION) and name != column]
    matched, came_with = [], {}
    for name in (*others, "root_name", "task_id"):
        plain = name.removeprefix(DIMENSION)
        if plain == "node":
            continue  # it would make many small strata, and does not decide what an agent does
        if name in _ALWAYS_MATCHED or new[name].is_in(old[name].implode()).sum() > len(new) / 2:
            matched.append(name)
        elif is_release_dimension(plain, settings):
            [(common, count)] = Counter(new[name]).most_common(1)
            if common and count > len(new) / 2:
                came_with[plain] = common
    # Where the sides have different tasks, the repeats of one task are not independent evidence.
    by_task = "task_id" not in matched
    both = pl.concat([old, new]).with_columns(
        is_new=is_new,
        is_earlier=is_earlier,
        stratum=pl.struct(is_new.is_not_null(), *matched).hash(),
        cluster=_first_stated(*["task_id"] * by_task, "session_id", "trace_id"),
    )
    variants = Counter(old[DIMENSION + PROMPT_VARIANT] if DIMENSION + PROMPT_VARIANT in old.columns else ())
    return Comparison(both, control, came_with, [each for each, _ in variants.most_common() if each])


def _first_stated(*columns: str) -> pl.Expr:
    return pl.coalesce(pl.col(name).replace("", None) for name in columns)


def _replaced(earlier: pl.Series, since: pl.Series) -> str | None:
    """Return the earlier value that has lost the largest share of the other runs, or else the commonest."""
    before, after = Counter(earlier.sort()), Counter(since)
    values: list[str] = [each for each, runs in before.most_common() if each and runs >= MIN_SESSIONS]
    return max(
        values, key=lambda each: before[each] / len(earlier) - after[each] / max(len(since), 1), default=None
    )
