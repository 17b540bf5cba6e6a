"""What the routes and the pages read and write, as plain functions that know nothing of HTTP."""
