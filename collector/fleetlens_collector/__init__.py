"""The collector: everything between the OTLP ports and the ClickHouse tables.

`service.py` starts and stops the parts. A request passes through them in two phases.

While the sender waits (`receiving.py`, usually run in a child process by `receiving_process.py`):

1. `receivers/` reads the request from the socket, over gRPC or HTTP, and checks who sent it.
2. `otlp/` decompresses and validates the body. The result is a `Record` (`record.py`).
3. `spool/` writes the record to disk. Only then is the request acknowledged.

Later, for many requests at once, `spool/job.py` hands one spool file to `loader.py`, which runs:

4. `decoding/`, which turns protobuf into columns.
5. `normalising/`, which reduces each span to a step: facts that do not depend on the span's convention.
   It uses `digests/` to replace texts with hashes.
6. `redaction/`, which removes secrets and personal data.
7. `search_text.py`, which adds the text that a phrase search reads.
8. The inserts into `steps`, `scores` and `hot_spans`. The batch is then published, which tells analytics
   that the rows are ready, and the spool file is deleted.

Stages 5 to 7 use `histories.py` to skip the messages that a model call repeats. That only saves time: a
collector needs no state about traces, so any span may go to any collector.

This package is internal. The supported interfaces are the command, the settings, the routes and the views.
"""
