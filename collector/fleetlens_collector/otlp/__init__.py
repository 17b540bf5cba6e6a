"""Reading OTLP requests: compression, protobuf and JSON."""
