"""One module per resource. The app includes the `router` of each, and `guard.py` protects them all."""
