"""A release gate between two cohorts. `runs.compare_stored` reads them and `gate.compare` judges."""
