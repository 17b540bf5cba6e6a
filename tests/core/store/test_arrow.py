import pyarrow as pa


def test_a_dictionary_that_repeats_a_value_is_stored_as_it_reads(store):
    """Only ClickHouse 25.8 crashes on this. tests/system/test_clickhouse.py uses that version."""
    streams = pa.DictionaryArray.from_arrays([4, 3, 2, 1, 0, 4], ["a", "", "b", "a", "b"])
    store.insert_arrow("batches", pa.table({"stream": streams, "rows": range(6)}))
    assert [
        stream for (stream,) in store.rows("SELECT stream FROM batches ORDER BY rows")
    ] == streams.to_pylist()
