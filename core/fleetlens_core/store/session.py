"""The ClickHouse settings that go with every statement, so that a server's own defaults change no result."""

from typing import Any

_COMMON: dict[str, Any] = {
    "async_insert": 0,
    # Every table's partition follows from its key, so no row has versions in two partitions.
    "do_not_merge_across_partitions_select_final": 1,
    # Rows are written as JSON. A nested value goes into a String column as its text.
    "input_format_skip_unknown_fields": 0,
    "input_format_json_read_arrays_as_strings": 1,
    "input_format_json_read_objects_as_strings": 1,
    "input_format_json_read_numbers_as_strings": 1,
    "input_format_json_read_bools_as_strings": 1,
    # `inserted_at` and other columns are left out of an insert, and get their DEFAULT.
    "input_format_defaults_for_omitted_fields": 1,
    "input_format_null_as_default": 1,
    "input_format_arrow_allow_missing_columns": 1,
    # Rows are read as JSON or Arrow.
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_quote_64bit_floats": 0,
    "output_format_json_quote_denormals": 0,
    "output_format_arrow_compression_method": "none",
    "output_format_arrow_string_as_string": 1,
    "output_format_arrow_low_cardinality_as_dictionary": 0,
}

EMBEDDED: dict[str, Any] = {
    **_COMMON,
    # The embedded engine shares its cores with the pipeline, and nobody reads its logs or profiles.
    "input_format_parallel_parsing": 0,
    "output_format_parallel_formatting": 0,
    "query_profiler_real_time_period_ns": 0,
    "query_profiler_cpu_time_period_ns": 0,
    "log_queries": 0,
    "log_processors_profiles": 0,
    "log_profile_events": 0,
}

SERVER: dict[str, Any] = {
    **_COMMON,
    # The rest are ClickHouse's defaults, which a user's profile may have changed.
    # What the SQL means.
    "enable_analyzer": 1,
    "prefer_column_name_to_alias": 0,
    "aggregate_functions_null_for_empty": 0,
    "empty_result_for_aggregation_by_empty_set": 0,
    "least_greatest_legacy_null_behavior": 0,
    "join_use_nulls": 0,
    "group_by_use_nulls": 0,
    "transform_null_in": 0,
    "cast_keep_nullable": 0,
    "data_type_default_nullable": 0,
    "count_distinct_implementation": "uniqExact",
    "final": 0,
    "extremes": 0,
    # A partial or remembered answer would pass for the whole truth, and a skipped row would be lost.
    "limit": 0,
    "timeout_overflow_mode": "throw",
    "read_overflow_mode": "throw",
    "result_overflow_mode": "throw",
    "group_by_overflow_mode": "throw",
    "sort_overflow_mode": "throw",
    "distinct_overflow_mode": "throw",
    "set_overflow_mode": "throw",
    "join_overflow_mode": "throw",
    "transfer_overflow_mode": "throw",
    "use_query_cache": 0,
    "input_format_allow_errors_num": 0,
    "input_format_allow_errors_ratio": 0,
    # An erasure reports rows as gone when its DELETE returns.
    "lightweight_deletes_sync": 2,
    "apply_deleted_mask": 1,
    # Not a default. On ClickHouse Cloud it makes a replica catch up before it answers. A single server
    # ignores it.
    "select_sequential_consistency": 1,
}
