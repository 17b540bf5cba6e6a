"""The coverage report: what the detectors cannot see in a fleet's spans, and how to fix the instrumentation.

Start with `report.py`. `advice.py` has the fix for each gap. The report adds the set-up mistakes that
`ids_in_names.py`, `clock_skews.py`, `unused_mappings.py` and `unrecognised.py` find. `power.py` says how
small a loss of quality the cohort scan would find.
"""
