import pytest

from fleetlens_core.store.cluster import Cluster, describe
from fleetlens_core.store.errors import StoreError
from fleetlens_core.store.migrations import migrations, tables
from fleetlens_core.store.migrations.schema import Target, statements

TARGET = Target(database="agents", synced=True, cluster="eu-main", first_slots=3)


def test_the_engine_parses_every_migration_for_a_cluster(store):
    ddl = [sql for changes in migrations().values() for each in changes for sql in statements(each, TARGET)]
    parsed = store.rows("SELECT formatQuerySingleLine(arrayJoin({ddl:Array(String)}))", {"ddl": ddl})
    assert len(parsed) > 2 * len(tables())
    assert all("ON CLUSTER `eu-main`" in sql for (sql,) in parsed)
    with pytest.raises(StoreError, match="Syntax error"):
        store.rows("SELECT formatQuery({sql:String})", {"sql": ddl[0].replace("ON CLUSTER", "ON")})


def test_only_rows_that_replace_each_other_are_held_to_the_first_shards():
    by_name = {table.name: statements(table, TARGET) for table in tables()}
    assert (
        "ReplicatedReplacingMergeTree('/clickhouse/tables/{shard}/agents/summaries', '{replica}', version)"
        in by_name["summaries"][0]
    )
    assert by_name["summaries"][1].endswith("'summaries_local', halfMD5(trace_id) % 3)")
    assert by_name["hot_spans"][1].endswith("'hot_spans_local', halfMD5(trace_id))")


def test_rows_that_replace_each_other_share_a_shard():
    for table in tables():
        assert not table.replacing or table.shard_by == "0" or "trace_id" in table.order_by, table.name


def test_a_cluster_is_described_by_its_replicas_and_weights():
    assert describe("main", [(2, 1, 1), (2, 3, 1)]) == Cluster(replicas=2, slots=4)
    assert describe("main", [(1, 1, 0)]) == Cluster(replicas=1, slots=1)


@pytest.mark.parametrize(
    ("shards", "named"),
    [
        ([], "no cluster 'main'"),
        ([(2, 1, 1), (3, 1, 1)], "2 to 3 replicas"),
        ([(2, 1, 0)], "internal_replication"),
    ],
)
def test_a_cluster_that_could_lose_rows_is_refused(shards, named):
    with pytest.raises(StoreError, match=named):
        describe("main", shards)
