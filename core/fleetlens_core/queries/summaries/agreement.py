"""Counts how often signals (symptoms and judges) and references (other scores) call the same runs bad."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from fleetlens_core.model.score import JUDGE_GRADER, Source
from fleetlens_core.queries.scores import BY_PERSON
from fleetlens_core.queries.summaries.cohorts import Selection
from fleetlens_core.store import Store, Values

_MAX_SIGNALS = 1_000
_SCORES = (
    "JSONExtract(score_details,"
    " 'Array(Tuple(name String, source String, quality Nullable(Float64), failing Bool))')"
)
# Each run's latest verdict from a person: 1 for bad, 0 for good and 2 for withdrawn.
_VERDICTS = (
    "SELECT trace_id, toUInt8(argMax(ifNull(1 - value, 2), (scored_at, batch_id)))"
    f" FROM scores WHERE {BY_PERSON} GROUP BY trace_id"
)


class Cells(NamedTuple):
    signal: str
    """A symptom metric, or a judge's name."""
    grader: int
    """The id of a judge's model and question, or -1 for a symptom."""
    both_bad: int = 0
    only_signal_bad: int = 0
    only_reference_bad: int = 0
    both_good: int = 0


class Reference(NamedTuple):
    source: str
    name: str
    runs: int
    bad_runs: int
    cells: list[Cells]


def against_people(
    store: Store, selection: Selection, symptoms: Mapping[str, str], limits: Values
) -> Reference:
    """`symptoms` maps each symptom metric to its SQL."""
    # Each run is tried with both verdicts, and the condition keeps the one that a person gave.
    either = f"arrayMap(bad -> ('{Source.PERSON.value}', '', toUInt8(bad)), [0, 1])"
    given = (
        f"trace_id GLOBAL IN (SELECT trace_id FROM scores WHERE {BY_PERSON})"
        f" AND (trace_id, reference.3) GLOBAL IN ({_VERDICTS})"
    )
    found = _count(store, selection, symptoms, references=either, condition=given, limit=1, limits=limits)
    return found[0] if found else Reference(Source.PERSON, "", 0, 0, [])


def against_scores(
    store: Store, selection: Selection, symptoms: Mapping[str, str], limit: int, limits: Values
) -> list[Reference]:
    """Return the most common scores that graders or agents sent, the most common first."""
    sent = (
        "arrayMap(s -> (s.2, s.1, toUInt8(s.4)),"
        f" arrayFilter(s -> s.2 != '{Source.JUDGE.value}' AND isNotNull(s.3), {_SCORES}))"
    )
    return _count(
        store, selection, symptoms, references=sent, condition="notEmpty(scores)", limit=limit, limits=limits
    )


def _count(
    store: Store,
    selection: Selection,
    symptoms: Mapping[str, str],
    *,
    references: str,
    condition: str,
    limit: int,
    limits: Values,
) -> list[Reference]:
    """`references` is SQL for a run's list of (source, name, is bad)."""
    values: dict[str, Any] = {"symptoms": ["", *symptoms]}
    # A signal is (name, grader, is bad), where -1 is unknown. Every run has the signal '', for the totals.
    flags = ", ".join(f"toInt8(ifNull(({sql}) > 0, -1))" for sql in ["0", *symptoms.values()])
    signals = f"""arrayConcat(
        arrayMap((metric, flag) -> (metric, toInt64(-1), flag), {{symptoms:Array(String)}}, [{flags}]),
        arrayMap(j -> (j.1, toInt64(measures[concat('{JUDGE_GRADER}', j.1)]), toInt8(j.4)),
            arrayFilter(j -> j.2 = '{Source.JUDGE.value}', {_SCORES})))"""
    rows = store.rows(
        f"""
        SELECT sender, score, sumIf(tp + fp + fn + tn, signal_name = '') AS total,
            sumIf(fn, signal_name = ''),
            groupArrayIf({_MAX_SIGNALS})((signal_name, signal_grader, tp, fp, fn, tn), signal_name != '')
        FROM (
            SELECT reference.1 AS sender, reference.2 AS score,
                signal.1 AS signal_name, signal.2 AS signal_grader,
                countIf(signal.3 = 1 AND reference.3 = 1) AS tp,
                countIf(signal.3 = 1 AND reference.3 = 0) AS fp,
                countIf(signal.3 = 0 AND reference.3 = 1) AS fn,
                countIf(signal.3 = 0 AND reference.3 = 0) AS tn
            FROM summaries FINAL ARRAY JOIN {references} AS reference ARRAY JOIN {signals} AS signal
            WHERE is_run AND {selection.condition(values)} AND {condition}
            GROUP BY sender, score, signal_name, signal_grader
        ) GROUP BY sender, score ORDER BY total DESC, score, sender LIMIT {limit:d}
        """,
        values,
        limits,
    )
    return [Reference._make((*row[:-1], [Cells(*each) for each in row[-1]])) for row in rows]
