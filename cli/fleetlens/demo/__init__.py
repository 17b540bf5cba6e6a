"""A simulated fleet. It reaches the pipeline only as spans, through the OpenTelemetry SDK and exporter."""
