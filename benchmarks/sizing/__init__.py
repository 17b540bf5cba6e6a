"""What one `fleetlens serve` needs: `python -m benchmarks.sizing`."""
