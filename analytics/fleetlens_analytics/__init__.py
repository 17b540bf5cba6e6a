"""From steps to alerts: runs, detectors, statistics, incidents and notifiers.

Internal: the supported interfaces are the command, the settings, the routes and the views.
"""
