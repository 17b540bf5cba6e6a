"""The logic behind the routes and the pages, as plain functions that know nothing about HTTP frameworks.

A service takes the store, the settings and its arguments. It refuses a request by raising `ApiError`.
Services read and write through `fleetlens_core.queries` and `fleetlens_analytics`, and pass the time and
memory limits in `settings.queries` to their queries.

Read `parameters.py` first. Each other file serves one resource, and `runs.py` is a typical one.
"""
