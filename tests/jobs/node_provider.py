from functools import partial
from unittest.mock import patch

from ray._private import parameter
from ray.autoscaler._private.fake_multi_node.node_provider import FakeMultiNodeProvider


class SeparateDisks(FakeMultiNodeProvider):
    """Each node unpacks a job's files in a place of its own, or a new one would delete those in use."""

    def _create_node_with_resources_and_labels(self, *arguments):
        with self.lock:
            folder = f"node-{self._next_node_id}/runtime_resources"
            with patch.object(
                parameter, "RayParams", partial(parameter.RayParams, runtime_env_dir_name=folder)
            ):
                super()._create_node_with_resources_and_labels(*arguments)
