"""Delivery of the outbox to the destinations in the settings."""
