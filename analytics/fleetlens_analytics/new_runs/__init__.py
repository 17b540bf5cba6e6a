"""How the leader's jobs get the new summaries of runs.

`reader.py` reads each summary once, for all the jobs. `memory.py` has what jobs keep between their ticks: the
rows that they have handled, and the recent runs of each session.
"""
