"""The cohort scan: finds cohorts whose metrics have changed, and follows each change until it ends.

For each metric, the scan predicts every run's value from its dimensions. A cheap screen adds up the
prediction errors of every cohort. When a sum grows large, a full test finds the cohort and the start time
that best explain the errors, and decides whether the evidence is strong enough for a finding.

Read in this order:

1. `job.py`, `scanner.py` and `metric_scanner.py`: the control flow, from the outside in.
2. `history.py` and `snapshot.py`: the runs in memory. `cohort_index.py` numbers their cohorts.
3. `predictor.py`: the expected value of a run. `new_values.py` handles releases, which have no past.
4. `screen.py`: the cheap check of every cohort.
5. `confirmation.py`: the full test. It uses `attribution.py` to choose the cohort.
6. `findings.py` and `follow_up.py`: writing a finding, updating it and resolving it.
7. `power.py`: predicts the smallest loss that all this would find, for the coverage report.

`prompt_variants.py` has what differs for the dimension that Fleetlens works out itself.

Words used throughout:

- *badness*: a metric's value, converted so that higher is always worse (`frames.to_badness`).
- *excess*: the observed badness minus the expected badness.
- *direction*: `WORSE` (1) or `BETTER` (-1). Excess times direction is positive for the change that is sought.
- *onset*: the time at which a change began.
- *evidence*: a log likelihood ratio, in *nats*. Evidence of h nats means that the runs are e^h times more
  likely with a change than without one. Thresholds and penalties are in nats too.
- *release*: a value, such as a prompt version, that an agent has only recently started to use.
- *code*: the integer that stands for a dimension value. `codes` has a row for each run and a column for each
  dimension, and a `Cohort` maps columns to codes.
"""
