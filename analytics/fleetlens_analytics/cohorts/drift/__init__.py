"""Drift: a release behaves differently from the one before it, whether for better or for worse.

`control.py` chooses the runs to compare, `behaviour.py` tests what moved, and `job.py` writes the findings.
"""
