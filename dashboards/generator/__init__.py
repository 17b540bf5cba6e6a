"""Grafana dashboards. `python -m dashboards.generator` writes them to dashboards/json."""
