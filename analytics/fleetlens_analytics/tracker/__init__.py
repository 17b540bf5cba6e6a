"""The tracker keeps each trace's summary and findings current as its spans, scores and notes arrive."""
