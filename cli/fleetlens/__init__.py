"""The `fleetlens` command, which wires the stages together, and the demo fleet.

Internal: the supported interfaces are the command, the settings, the routes and the views.
"""
