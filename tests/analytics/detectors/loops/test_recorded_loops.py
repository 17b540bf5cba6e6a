from benchmarks import loops
from tests.support.shared import needs_data


@needs_data
def test_the_framework_scenarios_are_judged_as_labelled_while_they_are_open():
    assert [row for row in loops.frameworks() if not row[-1]] == []
