"""Erasing traces by id, session or tenant, from every table and for good."""
