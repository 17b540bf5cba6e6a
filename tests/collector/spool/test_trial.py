import pytest

from fleetlens_collector.spool.trial import near_memory_limit


@pytest.mark.parametrize(
    ("limit", "anonymous", "near"), [("1000", 950, True), ("1000", 500, False), ("max", 950, False)]
)
def test_a_trial_is_stopped_near_the_containers_memory_limit_but_not_for_page_cache(
    tmp_path, limit, anonymous, near
):
    (tmp_path / "memory.max").write_text(f"{limit}\n")
    (tmp_path / "memory.stat").write_text(f"anon {anonymous}\nfile {1000 - anonymous}\n")
    assert near_memory_limit(tmp_path) is near
