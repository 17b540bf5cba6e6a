"""Explains an incident: what changed, what its bad runs share, who is affected, and whether the fix worked.

An explanation is worked out when it is asked for, from summaries and steps, which every run has. It does not
depend on which traces the sampler kept.

Read `report.py` for the answer and `explain.py` for the order of work. Then:

- `problem.py`: which runs an incident is about, and which of them are bad.
- `sample.py`, `traits.py`: the runs that are compared, and what can be said about each.
- `ranking.py`: which traits explain the loss.
- `releases.py`, `fix.py`: what changed, and whether the runs have recovered.
- `wording.py`: the sentences.
"""
