from fleetlens_analytics.sampling.caps import Caps
from fleetlens_core.model.verdict import Reason
from testkit.traces import START
from tests.support.summaries import summary


def test_revisions_of_a_trace_do_not_use_up_the_cap_of_the_others():
    caps, (first, second, third) = Caps(), (summary(START) for _ in range(3))
    assert caps.chance(Reason.FAILED, first, 1) == 1
    assert {caps.chance(Reason.FAILED, second, 1) for _ in range(5)} == {1 / 4}
    assert caps.chance(Reason.FAILED, third, 1) == (1 / 3) ** 2
