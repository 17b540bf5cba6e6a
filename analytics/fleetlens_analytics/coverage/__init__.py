"""The coverage report: what the detectors cannot see in a fleet's spans, and how to fix the instrumentation.

Start with `report.py`, which has the advice for each gap. It adds the set-up mistakes that `ids_in_names.py`
and `clock_skews.py` find. `power.py` says how small a loss of quality the cohort scan would find.
"""
