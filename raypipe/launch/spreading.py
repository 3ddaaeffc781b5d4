"""What a tool actor asks of the cluster under `tools.spread`."""

from raypipe.launch.layout import Layout, Role
from raypipe.services.base import Service


def tool_role(layout: Layout, service: Service) -> Role | None:
    """Return the role of a service's tool actors, or None if they stay on the driver's node.

    Those that only wait for a server stay, and so do the keys, the cache and the rate limit of a search.
    """
    tools = layout.recipe.tools
    if layout.is_local or not (tools.spread and service.cpus()):
        return None
    nodes = "tool" if layout.generator.nodes else None
    return Role(service.name, tools.workers, tools.workers, service.cpus(), 0, nodes, has_model=False)
