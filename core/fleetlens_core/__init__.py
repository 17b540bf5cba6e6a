"""Settings, row types, the clock and ClickHouse access.

Internal: the supported interfaces are the command, the settings, the routes and the views.
"""
