"""Which traces are kept, and the sweep that lets the rest expire."""
