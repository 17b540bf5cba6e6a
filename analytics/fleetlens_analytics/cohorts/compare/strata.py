"""Which runs of the two sides are set against each other, and what else tells the sides apart."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.compare.report import OtherDifference
from fleetlens_analytics.cohorts.history import DIMENSION
from fleetlens_analytics.cohorts.sample import is_release, longest_session
from fleetlens_analytics.statistics import Ints
from fleetlens_core.settings.cohorts import CohortSettings

CANDIDATE = "candidate"
CATEGORY = DIMENSION + "task_category"
LABEL = "label:"
TASK = LABEL + "task_id"

_KEPT = 0.8  # of one side's runs must still have a counterpart, or a dimension is too fine to stratify by
# A commit or version that leaves a side a counterpart for under this share of its runs, and for fewer
# than a pass usually takes, was rolled out with what is being compared. The overlap is the changeover.
_STRAY_SHARE = 0.1
_STRAY_RUNS = 300
_FEWEST_TASKS = 10  # as clusters, fewer can never pass a corrected level, however often each is run
_DIFFERENT = 0.2  # the share of runs that would have to change value for the sides to match
_PER_RUN_LABELS = (TASK, LABEL + "message_id")
_SHOWN_VALUES = 3


@dataclass(frozen=True)
class Strata:
    runs: pl.DataFrame
    """With the columns `stratum`, `cluster`, and `work`: a stratum of only the category and the task."""
    paired_tasks: int
    dimensions: list[str]


def stratify(runs: pl.DataFrame, compared: Collection[str], settings: CohortSettings) -> Strata:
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
    within_tasks = _keys(paired, [*base, TASK], columns, settings)
    between = _keys(unpaired, base, columns, settings)
    alone = (pl.col("session_id") == "") | (pl.len().over("session_id") > longest_session(len(runs)))
    session = pl.when(alone).then("trace_id").otherwise("session_id").hash()
    tasks = paired.n_unique([*base, TASK])
    cluster = _label([*base, TASK], 1) if tasks >= _FEWEST_TASKS else session
    labelled = [
        paired.with_columns(stratum=_label(within_tasks, 1), work=_label([*base, TASK], 1), cluster=cluster),
        unpaired.with_columns(stratum=_label(between, 2), work=_label(base, 2), cluster=session),
    ]
    used = {*(within_tasks if len(paired) else ()), *(between if len(unpaired) else ())}
    names = sorted(key.removeprefix(DIMENSION) for key in used if key != TASK and runs[key].n_unique() > 1)
    return Strata(pl.concat(labelled), tasks, names)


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


def _keys(runs: pl.DataFrame, base: list[str], columns: list[str], settings: CohortSettings) -> list[str]:
    keys = list(base)
    if runs[CANDIDATE].n_unique() == 2 and (before := _matched(runs, keys)).all():
        sizes = np.bincount(runs[CANDIDATE].to_numpy())
        for column in columns:
            after = _matched(runs, [*keys, column])
            stray = (after < np.minimum(_STRAY_SHARE * before, _STRAY_RUNS)).any()
            rolled_out = stray and is_release(column.removeprefix(DIMENSION), settings)
            if (after / sizes).max() >= _KEPT * (before / sizes).max() and not rolled_out:
                keys.append(column)
    return keys


def _matched(runs: pl.DataFrame, keys: list[str]) -> Ints:
    """How many runs of each side have a counterpart."""
    marked = runs.select(CANDIDATE, both=pl.col(CANDIDATE).n_unique().over(_label(keys, 0)) == 2)
    return marked.group_by(CANDIDATE).sum().sort(CANDIDATE)["both"].to_numpy()


def _label(keys: list[str], seed: int) -> pl.Expr:
    return pl.struct(pl.col(CANDIDATE).is_null(), *keys).hash(seed)


def _distance(runs: pl.DataFrame, column: str) -> float:
    """The total variation distance between the sides' values."""
    share = pl.when(CANDIDATE).then(1 / pl.col(CANDIDATE).sum()).otherwise(-1 / (~pl.col(CANDIDATE)).sum())
    return round(float(runs.select(column, share=share).group_by(column).sum()["share"].abs().sum()) / 2, 9)


def _shares(values: pl.Series) -> dict[str, float]:
    counts = sorted(values.value_counts().iter_rows(), key=lambda row: (-row[1], row[0]))
    return {value: round(count / len(values), 3) for value, count in counts[:_SHOWN_VALUES]}
