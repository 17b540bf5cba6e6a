"""The code that all roles share.

Read it in this order:

- `model/`: the row types that the stages exchange.
- `store/`: the ClickHouse connection, the migrations, and the feeds that tell a job about new rows.
- `queries/`: the SQL, in one module for each table.
- `conventions/`: each vendor's attribute names and message formats.
- `settings/`: the settings model.
- `jobs.py` and `clock.py`: the interface of a background job, and how it reads the time.

These modules are internal. The supported interfaces are the command, the settings, the routes and the SQL
views.
"""
