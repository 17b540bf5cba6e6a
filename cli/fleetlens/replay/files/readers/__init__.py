"""One reader for each JSON format that is not an OTLP request. Each turns its records into OTLP/JSON.

`otlp.py` has the shape of a reader, and `values.py` reads ids and times. `../records.py` lists the readers.
"""
