"""The OTLP ports. A receiver validates a request, writes it to the spool and acknowledges it.

Read the files in this order:

- `server.py` runs both receivers on one event loop.
- `http.py` and `grpc_call.py` handle one request in each protocol.
- `intake.py` has the steps that both protocols share. It uses `senders.py` to check tokens, `uploads.py` to
  limit memory, and `replies.py` for the answers. `claims.py` and `allowance.py` apply a token's limits.
- `http_server.py`, `grpc.py` and `sockets.py` handle connections, timeouts and TLS.
"""
