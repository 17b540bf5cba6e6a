"""Judges: models, at endpoints that the user names, that score a sample of the runs.

Read in this order:

1. `job.py`: the control flow in `serve`. `files.py` does the same for `analyze` and `compare`.
2. `steering.py`: which runs are chosen. `pacing.py`: how many, and when. Neither does any I/O.
3. `caller.py`: calls one judge within its hourly cap, and stores the results.
4. `prompt.py`: what the judge is asked. `client.py`: the request, and how the answer is read.
5. `usage.py`: what judging has cost.

`runs/conversation.py` builds the transcript. `cohorts/judged.py` keeps the statistics right.
"""
