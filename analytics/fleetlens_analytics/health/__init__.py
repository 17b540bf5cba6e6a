"""Detects, repairs and reports faults in Fleetlens itself. These jobs run only in `fleetlens serve`.

Read the files in this order:

1. `part_check` finds damaged ClickHouse data parts and detaches them. `repair` rebuilds what it can.
2. `reporter` shares each process's faults with the other processes, through the store. `stalls` has the
   rules for naming processes and for describing stalled jobs.
3. `watchdog` sends those faults to the alert destinations, and `own_alerts` stores its open alerts.
4. `heartbeat` tells an outside service that alerts can still be sent.
5. `jobs` builds the ones that only the leader runs.

The watchdog and the heartbeat read only memory, so they keep working while ClickHouse is down.
"""
