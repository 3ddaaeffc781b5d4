"""What each tool actor asks of a cluster under `tools.spread`."""

import pytest

from raypipe.config.loading import load_recipe
from raypipe.launch.layout import ROLE_NODES, lay_out
from raypipe.launch.spreading import tool_role
from raypipe.services.base import tools_of
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError
from tests.tasks.chat.test_toolbox import FUNCTIONS, recipe_with

SPREAD = ["tools.spread=true", "sandbox.concurrency=6"]
FUSION = ["tools.spread=true", "sandbox.kind=fusion", "sandbox.url=http://127.0.0.1:9"]


def needs(recipe, resources=(), can_grow=True):
    layout = lay_out(recipe, {"CPU": 4, **dict(resources)}, can_grow)
    roles = (tool_role(layout, service) for service in tools_of(make_task(recipe).services()).values())
    return [role and role.needs for role in roles]


def test_a_sandbox_asks_for_its_cores_only_when_it_is_spread_over_a_cluster():
    recipe = load_recipe("tgpr-functions", SPREAD)
    assert needs(recipe) == [{"CPU": 6}]
    assert needs(recipe, {ROLE_NODES: 1}) == [{"CPU": 6, "raypipe_tool": 1}]
    assert needs(recipe, can_grow=False) == needs(load_recipe("tgpr-functions", SPREAD[1:])) == [None]


def test_tools_that_only_wait_for_a_server_stay_with_the_driver():
    assert needs(load_recipe("tgpr-functions", FUSION)) == needs(load_recipe("quickstart", SPREAD)) == [None]
    assert needs(recipe_with({"kind": "mcp", "url": "http://127.0.0.1:9"}, overrides=SPREAD)) == [None]


def test_a_users_functions_and_servers_share_one_core():
    tools = FUNCTIONS, {"kind": "mcp", "command": ["shop"]}
    assert needs(recipe_with(*tools, overrides=SPREAD[:1])) == [{"CPU": 1}]
    assert needs(recipe_with(*tools, {"kind": "python"}, overrides=SPREAD)) == [{"CPU": 7}]


def test_a_spread_sandbox_is_not_sized_by_the_drivers_cores():
    with pytest.raises(InputError, match=r"tools\.spread needs sandbox\.concurrency"):
        load_recipe("tgpr-functions", SPREAD[:1])
    with pytest.raises(InputError, match=r"tools\.spread needs sandbox\.concurrency"):
        recipe_with({"kind": "python"}, overrides=SPREAD[:1])
