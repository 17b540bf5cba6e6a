"""The spool: a queue on disk that holds acknowledged requests until ClickHouse has stored them.

Requests are appended to a file called a *segment*. A segment is *open* while it is written, and *sealed*
after that. Each sealed segment is loaded as one batch, and then deleted.

- Writing: `commit.py` groups requests, and `directory.py` appends them in the format of `segment.py`, with
  the durable writes of `disk.py`.
- Loading: `job.py` passes each segment to the loader.
- When a batch cannot be loaded: `parts.py` splits it to find the bad spans, `trial.py` tests whether they
  crash the process, and `set_aside.py` keeps them for an operator.
"""
