"""OTLP over gRPC and HTTP. A request is validated, spooled and acknowledged, and nothing more."""
