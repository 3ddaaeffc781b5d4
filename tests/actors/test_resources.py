import pytest

from actors.resources import share_out
from raypipe.config.loading import load_recipe
from raypipe.errors import InputError


@pytest.mark.parametrize(("gpus", "generators", "share"), [(0, 1, 0), (1, 1, 0.5), (1, 2, 0.333), (4, 3, 1)])
def test_roles_share_gpus_only_when_there_are_too_few(gpus, generators, share):
    recipe = load_recipe("quickstart", [f"generator.workers={generators}"])
    assert [role.gpus for role in share_out(recipe, {"CPU": 8, "GPU": gpus})] == [share, share]


@pytest.mark.parametrize(("gpus", "setting"), [(0, "model.device=cuda"), (1, "learner.workers=2")])
def test_what_cannot_fit_is_refused(gpus, setting):
    with pytest.raises(InputError, match=f"do not fit on {gpus} GPUs"):
        share_out(load_recipe("quickstart", [setting]), {"CPU": 8, "GPU": gpus})
