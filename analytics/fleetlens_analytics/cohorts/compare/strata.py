"""Which runs of the two sides are set against each other, and what else tells the sides apart."""

from collections.abc import Collection
from dataclasses import dataclass

import polars as pl

from fleetlens_analytics.cohorts.compare.report import OtherDifference
from fleetlens_analytics.cohorts.history import DIMENSION

CANDIDATE = "candidate"
CATEGORY = DIMENSION + "task_category"
LABEL = "label:"
TASK = LABEL + "task_id"

_KEPT = 0.8  # of one side's runs must still have a counterpart, or a dimension is too fine to stratify by
_DIFFERENT = 0.2  # the share of runs that would have to change value for the sides to match
_PER_RUN_LABELS = (TASK, LABEL + "message_id")
_SHOWN_VALUES = 3


@dataclass(frozen=True)
class Strata:
    runs: pl.DataFrame
    """With the columns `stratum` and `cluster`."""
    paired_tasks: int
    dimensions: list[str]


def stratify(runs: pl.DataFrame, compared: Collection[str]) -> Strata:
    """Runs of a task that both sides ran are compared within the task, the rest within their dimensions."""
    both = pl.col(CANDIDATE).n_unique() == 2
    categorised = runs.filter(pl.col(CATEGORY) != "")[CANDIDATE].n_unique() == 2
    base = [CATEGORY] if categorised and "task_category" not in compared else []
    columns = [
        c for c in runs.columns if c.startswith(DIMENSION) and c not in base and runs[c].n_unique() > 1
    ]
    columns = [c for c in columns if c.removeprefix(DIMENSION) not in compared]
    columns.sort(key=lambda column: (-_distance(runs, column), column))
    shared = (pl.col(TASK) != "") & both.over([*base, TASK])
    paired, unpaired = runs.filter(shared), runs.filter(~shared)
    within_tasks, between = _keys(paired, [*base, TASK], columns), _keys(unpaired, base, columns)
    session = pl.when(pl.col("session_id") == "").then("trace_id").otherwise("session_id")
    labelled = [
        paired.with_columns(stratum=_label(within_tasks, 1), cluster=_label([*base, TASK], 1)),
        unpaired.with_columns(stratum=_label(between, 2), cluster=session.hash()),
    ]
    used = {*(within_tasks if len(paired) else ()), *(between if len(unpaired) else ())}
    names = sorted(key.removeprefix(DIMENSION) for key in used if key != TASK and runs[key].n_unique() > 1)
    return Strata(pl.concat(labelled), labelled[0]["cluster"].n_unique(), names)


def other_differences(runs: pl.DataFrame, compared: Collection[str]) -> list[OtherDifference]:
    found = []
    for column in sorted(runs.columns):
        name = column.partition(":")[2]
        if not column.startswith((DIMENSION, LABEL)) or column in _PER_RUN_LABELS or name in compared:
            continue
        sides = [runs.filter(pl.col(CANDIDATE) == side)[column] for side in (False, True)]
        # Small sides differ by chance, the more so the more values there are.
        chance = (runs[column].n_unique() * sum(1 / len(side) for side in sides)) ** 0.5 / 2
        distance = _distance(runs, column)
        if column.startswith(LABEL):
            differs = set(sides[0]) != set(sides[1]) or distance > _DIFFERENT + chance
        else:
            differs = distance > _DIFFERENT + chance or (
                distance == 1 and all(s.n_unique() == 1 for s in sides)
            )
        if differs:
            found.append(OtherDifference(name=name, baseline=_shares(sides[0]), candidate=_shares(sides[1])))
    return found


def _keys(runs: pl.DataFrame, base: list[str], columns: list[str]) -> list[str]:
    keys = list(base)
    if runs[CANDIDATE].n_unique() == 2 and (matched := _matched(runs, keys)):
        for column in columns:
            if _matched(runs, [*keys, column]) >= _KEPT * matched:
                keys.append(column)
    return keys


def _matched(runs: pl.DataFrame, keys: list[str]) -> float:
    """The share of runs that have a counterpart, on the side where that is greater."""
    marked = runs.select(CANDIDATE, both=pl.col(CANDIDATE).n_unique().over(_label(keys, 0)) == 2)
    return float(max(marked.group_by(CANDIDATE).mean()["both"]))


def _label(keys: list[str], seed: int) -> pl.Expr:
    return pl.struct(pl.col(CANDIDATE).is_null(), *keys).hash(seed)


def _distance(runs: pl.DataFrame, column: str) -> float:
    """The total variation distance between the sides' values."""
    share = pl.when(CANDIDATE).then(1 / pl.col(CANDIDATE).sum()).otherwise(-1 / (~pl.col(CANDIDATE)).sum())
    return round(float(runs.select(column, share=share).group_by(column).sum()["share"].abs().sum()) / 2, 9)


def _shares(values: pl.Series) -> dict[str, float]:
    counts = sorted(values.value_counts().iter_rows(), key=lambda row: (-row[1], row[0]))
    return {value: round(count / len(values), 3) for value, count in counts[:_SHOWN_VALUES]}
