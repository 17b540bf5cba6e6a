"""Sends kept traces to other OTLP endpoints.

`job.py` follows the verdicts and retries failures. `unsent.py` finds the spans that a destination still
lacks. `transport.py` makes one request over gRPC or HTTP.
"""
