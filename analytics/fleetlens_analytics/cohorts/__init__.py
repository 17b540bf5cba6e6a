"""Cohorts: the continuous scan, comparisons and queries."""
