"""What Fleetlens learns about each agent from its earlier runs."""
