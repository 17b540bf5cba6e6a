"""Statistics on cohorts. A cohort is the set of runs that share one or two dimension values.

The package has four independent parts:

- `scan/`: a job that checks every cohort for regressions as runs arrive.
- `compare/`: compares two cohorts on request, as a release gate.
- `drift/`: a job that says how a release behaves differently, for better or worse.
- `query.py`: serves any metric by cohort and over time.

First read what they share: `metrics.py` (what can be measured), `frames.py` (runs as a data frame),
`releases.py` (what counts as a release), `judged.py` (a judge's scores), `score_units.py` (a score's own
scale) and `selection.py` (cohorts as users write them). `docs/reference/statistics.md` describes the methods.
"""
