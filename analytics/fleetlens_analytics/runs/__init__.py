"""From steps to runs."""
