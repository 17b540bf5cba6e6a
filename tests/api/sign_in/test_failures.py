from starlette.requests import Request

from fleetlens_api.sign_in.failures import FAILURES_PER_MINUTE, MAX_CLIENTS, Failures, address_of
from fleetlens_core.clock import SECOND, SimulatedClock


def test_a_client_waits_out_the_minute_and_others_do_not():
    failures = Failures(clock := SimulatedClock(0))
    assert not any(failures.count("a") for _ in range(FAILURES_PER_MINUTE))
    clock.move_to(20 * SECOND)
    assert (failures.count("a"), failures.count("b")) == (40, 0)
    clock.move_to(60 * SECOND)
    assert failures.count("a") == 0


def test_successes_are_not_counted():
    failures = Failures(SimulatedClock(0))
    for _ in range(2 * FAILURES_PER_MINUTE):
        assert failures.count("a") == 0
        failures.take_back("a")


def test_a_full_table_forgets_the_oldest_client_and_blocks_nobody():
    failures = Failures(SimulatedClock(0))
    for _ in range(FAILURES_PER_MINUTE):
        failures.count("oldest")
    assert not any(failures.count(client) for client in range(MAX_CLIENTS))
    assert failures.count("oldest") == 0


def test_one_ipv6_network_is_one_client_but_mapped_ipv4_addresses_are_not():
    hosts = ("2001:db8::1", "2001:db8::2", "::ffff:192.0.2.1", "192.0.2.2")
    found = [address_of(Request({"type": "http", "client": (host, 1)})) for host in hosts]
    assert found == ["2001:db8::/64", "2001:db8::/64", "192.0.2.1", "192.0.2.2"]
