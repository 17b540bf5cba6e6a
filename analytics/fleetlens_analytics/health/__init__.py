"""Fleetlens watching itself.

`parts` finds damaged data and `repair` rebuilds what it can. `reporter` shares each process's faults through
the store. `watchdog` sends them to the alert destinations, and `heartbeat` tells an outside service that all
is well. Those two never wait for ClickHouse, so they work when nothing else does.
"""
