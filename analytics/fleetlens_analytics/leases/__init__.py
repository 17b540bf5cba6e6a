"""Shares the slots and the leader's jobs among the live analytics replicas. There is no coordinator.

Read the files in this order:

1. `assignment` is a pure function from the live replicas to the work that each should do.
2. `keeper` is the job that renews this process's lease, and claims and gives up work to match.

`fleetlens_core/store/fence.py` stops the jobs of a lease that has run out, and the command's
`runtime/handover.py` starts and stops the jobs. A process with the embedded store uses none of this.
"""
