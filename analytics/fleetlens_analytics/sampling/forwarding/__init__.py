"""Kept traces, sent on to other OTLP endpoints."""
