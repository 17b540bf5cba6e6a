"""The tracker decides when each trace is summarised again, as its spans, scores and notes arrive.

It only schedules. The summaries are made in `runs/`, and the findings in `detectors/`.

Start with `job.py`. It uses `revision_queue.py` to choose the traces to revise, `closing.py` to decide when a
trace closes, `cache.py` to hold traces in memory, and `restore.py` to read them back from the store.
"""
