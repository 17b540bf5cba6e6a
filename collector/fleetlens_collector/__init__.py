"""From OTLP to ClickHouse: receivers, spool, decoding, dialects, sampler and forwarder.

Internal: the supported interfaces are the command, the settings, the routes and the views.
"""
