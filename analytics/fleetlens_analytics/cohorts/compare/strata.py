"""Groups the runs of a comparison into strata, and lists the other ways in which the sides differ.

A stratum is a group of similar runs, such as those of one task. The sides are compared within each stratum,
so a side that happened to get easier work does not look better. A cluster is a group of runs whose outcomes
are not independent: a task or a session.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import polars as pl

from fleetlens_analytics.cohorts.compare.report import OtherDifference
from fleetlens_analytics.cohorts.frames import DIMENSION, max_session_runs
from fleetlens_analytics.cohorts.releases import is_release_dimension
from fleetlens_analytics.statistics import Ints
from fleetlens_core.model.prompt import PROMPT_VARIANT
from fleetlens_core.settings.analytics import CohortSettings

CANDIDATE = "candidate"
CATEGORY = DIMENSION + "task_category"
LABEL = "label:"
TASK = LABEL + "task_id"

# A run is "matched" if its stratum also has runs of the other side. A dimension is too fine to stratify by
# unless at least one side keeps this share of its matched runs.
_MIN_MATCHED_SHARE = 0.8
# A commit or version may have been rolled out together with the thing that is compared. The sides then
# overlap only during the changeover, so it must not be used to stratify. This is assumed when a side would
# keep less than this share of its matched runs, and fewer runs than a pass usually needs.
_CHANGEOVER_SHARE = 0.1
_CHANGEOVER_RUNS = 300
# With fewer clusters than this, no result could be significant, however often each task is run.
_MIN_TASK_CLUSTERS = 10
# A dimension differs between the sides if this share of runs would have to change value to make them equal.
_MIN_DISTANCE = 0.2
_PER_RUN_LABELS = (TASK, LABEL + "message_id")
_SHOWN_VALUES = 3
_PROMPT_TAGS = ("prompt_version", "prompt_name")


@dataclass(frozen=True)
class Strata:
    runs: pl.DataFrame
    """The runs with three more columns of group ids: `stratum`, `cluster`, and `work`, which is a coarser
    stratum that uses only the task category and the task."""
    paired_tasks: int
    dimensions: list[str]


def stratify(runs: pl.DataFrame, compared: Collection[str], settings: CohortSettings) -> Strata:
    """Assign each run to a stratum and a cluster. `compared` names the dimensions that define the sides.

    If both sides ran a task, its runs are compared within that task. The other runs are compared with runs
    that have the same dimension values.
    """
    has_both_sides = pl.col(CANDIDATE).n_unique() == 2
    categorised = runs.filter(pl.col(CATEGORY) != "")[CANDIDATE].n_unique() == 2
    base = [CATEGORY] if categorised and "task_category" not in compared else []
    columns = [
        c for c in runs.columns if c.startswith(DIMENSION) and c not in base and runs[c].n_unique() > 1
    ]
    # A variant is worked out from the prompt, so it may be the very change that is compared, under any tag.
    same_change = {PROMPT_VARIANT, *(_PROMPT_TAGS if PROMPT_VARIANT in compared else ())}
    columns = [c for c in columns if c.removeprefix(DIMENSION) not in {*compared, *same_change}]
    columns.sort(key=lambda column: (-_distance(runs, column), column))
    is_paired = (pl.col(TASK) != "") & has_both_sides.over([*base, TASK])
    paired, unpaired = runs.filter(is_paired), runs.filter(~is_paired)
    within_tasks = _stratum_columns(paired, [*base, TASK], columns, settings)
    between = _stratum_columns(unpaired, base, columns, settings)
    no_session = (pl.col("session_id") == "") | (pl.len().over("session_id") > max_session_runs(len(runs)))
    session = pl.when(no_session).then("trace_id").otherwise("session_id").hash()
    tasks = paired.n_unique([*base, TASK])
    cluster = _group_id([*base, TASK], 1) if tasks >= _MIN_TASK_CLUSTERS else session
    labelled = [
        paired.with_columns(
            stratum=_group_id(within_tasks, 1), work=_group_id([*base, TASK], 1), cluster=cluster
        ),
        unpaired.with_columns(stratum=_group_id(between, 2), work=_group_id(base, 2), cluster=session),
    ]
    used = {*(within_tasks if len(paired) else ()), *(between if len(unpaired) else ())}
    names = sorted(key.removeprefix(DIMENSION) for key in used if key != TASK and runs[key].n_unique() > 1)
    return Strata(pl.concat(labelled), tasks, names)


def other_differences(runs: pl.DataFrame, compared: Collection[str]) -> list[OtherDifference]:
    """Return the dimensions and labels, apart from those in `compared`, in which the sides differ."""
    found = []
    expected = {*compared, *(PROMPT_VARIANT for tag in _PROMPT_TAGS if tag in compared)}
    for column in sorted(runs.columns):
        name = column.partition(":")[2]
        if not column.startswith((DIMENSION, LABEL)) or column in _PER_RUN_LABELS or name in expected:
            continue
        # An agent's first runs have no variant, because its prompt has not been learned yet.
        known = runs.filter(pl.col(column) != "") if name == PROMPT_VARIANT else runs
        sides = [known.filter(pl.col(CANDIDATE) == side)[column] for side in (False, True)]
        if not all(map(len, sides)):
            continue
        # Small sides differ by chance, especially in a column with many values.
        chance = (known[column].n_unique() * sum(1 / len(side) for side in sides)) ** 0.5 / 2
        distance = _distance(known, column)
        if column.startswith(LABEL):
            differs = set(sides[0]) != set(sides[1]) or distance > _MIN_DISTANCE + chance
        else:
            differs = distance > _MIN_DISTANCE + chance or (
                distance == 1 and all(s.n_unique() == 1 for s in sides)
            )
        if differs:
            found.append(
                OtherDifference(
                    name=name, baseline=_common_values(sides[0]), candidate=_common_values(sides[1])
                )
            )
    return found


def _stratum_columns(
    runs: pl.DataFrame, base: list[str], columns: list[str], settings: CohortSettings
) -> list[str]:
    """Return `base` and each of `columns` that can be added without leaving too many runs unmatched."""
    keys = list(base)
    if runs[CANDIDATE].n_unique() == 2 and (before := _matched_runs(runs, keys)).all():
        sizes = np.bincount(runs[CANDIDATE].to_numpy())
        for column in columns:
            after = _matched_runs(runs, [*keys, column])
            barely_overlaps = (after < np.minimum(_CHANGEOVER_SHARE * before, _CHANGEOVER_RUNS)).any()
            rolled_out = barely_overlaps and is_release_dimension(column.removeprefix(DIMENSION), settings)
            if (after / sizes).max() >= _MIN_MATCHED_SHARE * (before / sizes).max() and not rolled_out:
                keys.append(column)
    return keys


def _matched_runs(runs: pl.DataFrame, keys: list[str]) -> Ints:
    """Return, for each side, how many of its runs share their values of `keys` with the other side."""
    marked = runs.select(CANDIDATE, both=pl.col(CANDIDATE).n_unique().over(_group_id(keys, 0)) == 2)
    return marked.group_by(CANDIDATE).sum().sort(CANDIDATE)["both"].to_numpy()


def _group_id(keys: list[str], seed: int) -> pl.Expr:
    """Return a hash of the `keys` columns. The first field is a constant, which lets `keys` be empty."""
    return pl.struct(pl.col(CANDIDATE).is_null(), *keys).hash(seed)


def _distance(runs: pl.DataFrame, column: str) -> float:
    """Return the total variation distance between the sides' values: 0 if equal, 1 if disjoint."""
    share = pl.when(CANDIDATE).then(1 / pl.col(CANDIDATE).sum()).otherwise(-1 / (~pl.col(CANDIDATE)).sum())
    return round(float(runs.select(column, share=share).group_by(column).sum()["share"].abs().sum()) / 2, 9)


def _common_values(values: pl.Series) -> dict[str, float]:
    counts = sorted(values.value_counts().iter_rows(), key=lambda row: (-row[1], row[0]))
    return {value: round(count / len(values), 3) for value, count in counts[:_SHOWN_VALUES]}
