"""A simulated fleet of agents. It sends real spans through the OpenTelemetry SDK, as any agent would.

`world.py` defines the agents and their problems. `fleet.py` starts runs, `scenarios.py` decides what happens
in each run, and `conversation.py` turns that into spans. `progress.py` lets a later demo go on
where this one stopped.
"""
