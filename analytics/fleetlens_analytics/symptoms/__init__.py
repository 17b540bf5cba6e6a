"""Symptoms: things that are visible in a run and usually mean that it went badly, such as a refusal.

A symptom is a measure on the run's summary, and never a finding. Only a rise in its rate alerts anyone.

Start with `assess.py`. It uses `ending.py` to find the final reply, and `tool_calls.py` and `user_turns.py`
for the symptoms that are not in that reply. `session_job.py` finds requests that repeat an earlier trace.
The collector has already read the texts, and left marks on their digests.
"""
