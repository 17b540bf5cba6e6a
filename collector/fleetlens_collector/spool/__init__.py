"""Acknowledged requests on disk, until ClickHouse holds them."""
