from hypothesis import given
from hypothesis import strategies as st

from fleetlens_api.sign_in.groups import caller_as
from fleetlens_core.caller import Caller
from fleetlens_core.model.owners import is_inside
from fleetlens_core.settings.sign_on import GroupSettings

DIMENSIONS = st.sampled_from(["agent", "tenant"])
VALUES = st.lists(st.sampled_from("ab"), min_size=1, unique=True)
GROUPS = st.builds(
    GroupSettings,
    name=st.just("group"),
    scopes=st.sampled_from([["read"], ["read", "respond"], ["read", "score"], ["admin"]]),
    where=st.dictionaries(DIMENSIONS, VALUES),
)


def allowed(caller, owners):
    return caller.scopes if is_inside(owners, caller.where) else set()


@given(st.lists(GROUPS, min_size=1, max_size=3), st.dictionaries(DIMENSIONS, VALUES))
def test_a_person_can_do_to_a_run_exactly_what_one_of_their_groups_could_alone(groups, owners):
    alone = [allowed(Caller.of("ada", group.scopes, group.where), owners) for group in groups]
    by_switching = [allowed(caller_as("ada", group, groups), owners) for group in groups]
    assert set().union(*by_switching) == set().union(*alone)


def test_a_wider_groups_scopes_need_no_switch():
    team = GroupSettings(name="team", scopes=["read", "respond"], where={"tenant": ["a"]})
    graders = GroupSettings(name="graders", scopes=["read", "score"])
    assert caller_as("ada", team, [team, graders]).scopes == {"read", "respond", "score"}
    assert caller_as("ada", graders, [team, graders]).scopes == {"read", "score"}
