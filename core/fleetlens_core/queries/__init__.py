"""All SQL, with one module for each table. No other code names a table, apart from the migrations."""
