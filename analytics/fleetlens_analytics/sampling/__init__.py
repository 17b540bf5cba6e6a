"""Tail sampling: decides which traces are kept, lets the others expire, and forwards the kept ones.

Read the files in this order:

1. `job.py`: the sampler job, which gathers what a decision needs and writes the verdicts.
2. `decision.py`: how one trace gets its verdict and weight.
3. `rules.py` and `reasons.py`: the user's rules, and the built-in reasons to keep a trace.
4. `sweep.py`: moves kept spans out of the hot window, and deletes the rest.
5. `forwarding/`: sends kept traces to other OTLP endpoints.
"""
