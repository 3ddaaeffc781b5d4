import pytest
import ray

from actors.workers.batch_reader import BatchReader
from actors.workers.events import GeneratorLinks
from actors.workers.generator import Generator
from actors.workers.judge import Judge
from actors.workers.queue import Queue
from actors.workers.weight_transfer import publish
from actors.workers.weights import WeightStore
from raypipe.config.loading import load_recipe
from raypipe.launch.layout import lay_out
from raypipe.tree import tokens_of
from tests.scripted import PROBLEM
from tests.tiny import plain_scores, tiny_model
from tests.tiny_run import tiny_overrides

pytestmark = [pytest.mark.launch, pytest.mark.usefixtures("cluster")]


def start(role, *arguments):
    return ray.remote(role).options(num_cpus=0).remote(*arguments)


def test_a_generator_samples_only_from_published_weights_also_after_a_restart(model_folder):
    """A new generator first loads the model on disk, which matches no version and must not be sampled."""
    settings = ["flow.groups_per_step=1", "flow.max_staleness=0", "env.max_action_tokens=4"]
    recipe = load_recipe("quickstart", tiny_overrides(model_folder, "unused", *settings))
    queue, store = start(Queue, "test", [PROBLEM], recipe), start(WeightStore)
    judge, generator = start(Judge, recipe, {}, queue), None
    for version in range(4):
        if version == 2:
            ray.kill(generator)
            with pytest.raises(ray.exceptions.RayActorError):
                ray.get(generator.run.remote(), timeout=60)
            ray.get(queue.release.remote("generator-0"))  # As the pool does.
        if version in (0, 2):
            layout = lay_out(recipe, {"CPU": 2}, can_grow=False)
            generator = start(
                Generator,
                f"generator-{version}",
                layout,
                GeneratorLinks("test", {"retriever": []}, store, queue, [judge]),
            )
            ray.get(generator.start.remote(), timeout=200)
            generator.run.remote()
        model = tiny_model(seed=10 + version)
        publish(store, version, ((name, value.detach()) for name, value in model.named_parameters()), 60)
        if version:
            queue.advance.remote()
        ((group, _),) = BatchReader(queue, 60).take(ray.get(queue.batch.remote(200)).groups)
        for tree in group.trees:
            for node in tree.nodes[1:]:
                expected = plain_scores(model, tokens_of(tree.path(node.parent)), node.action_ids)
                assert (set(node.versions), node.logprobs) == ({version}, pytest.approx(expected, abs=1e-4))
    for actor in (generator, judge, queue, store):
        ray.kill(actor)
