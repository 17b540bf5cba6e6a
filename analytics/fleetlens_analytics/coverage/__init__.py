"""What the detectors cannot see in a fleet's spans, and how to fix the instrumentation."""
