"""Erases traces from every table, permanently. A request names a trace, a session or a tenant.

`job.py` has all the logic. The statements are in `fleetlens_core.queries.erasures`.
"""
