"""Statistics on cohorts. A cohort is the set of runs that share one or two dimension values.

The package has three independent parts:

- `scan/`: a job that checks every cohort for regressions as runs arrive.
- `compare/`: compares two cohorts on request, as a release gate.
- `query.py`: serves any metric by cohort and over time.

First read what they share: `metrics.py` (what can be measured), `frames.py` (runs as a data frame) and
`selection.py` (cohorts as users write them). `docs/reference/statistics.md` describes the methods.
"""
