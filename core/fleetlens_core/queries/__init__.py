"""All SQL statements, with one module for each table. No other code names a table, apart from the migrations.

A query is a plain function that takes the store and binds its values as parameters.
The only SQL that a caller passes in is a metric's expression, from `cohorts/metrics.py` in analytics.
A `limits` argument holds ClickHouse settings, such as a time limit, for the statements that the call runs.

For the tables that a span passes through, read `spans`, `steps`, `summaries`, `findings` and `verdicts`, in
that order. A few modules, such as `sweep` and `backup`, serve one job whose statements join several tables.
`common` has the pieces of SQL that modules share. The columns are defined in `store/migrations`.
"""
