"""The search that a recipe names, for any kind of retriever that the run does not serve itself."""

from raypipe.config.plugin import PluginConfig
from raypipe.config.search import RemoteConfig, ToolsConfig, WebConfig
from raypipe.envs.search import Search
from raypipe.plugins.adapters import PluginTool
from raypipe.search.client import SearchClient
from raypipe.search.remote import RemoteRetriever
from raypipe.search.web import WebSearch


def outside_search(config: RemoteConfig | WebConfig | PluginConfig, tools: ToolsConfig) -> Search:
    """Checks the settings, the key and the cache, and searches nothing."""
    if isinstance(config, WebConfig):
        return WebSearch(config, tools).search
    service = (
        RemoteRetriever(config, tools.timeout_s) if isinstance(config, RemoteConfig) else PluginTool(config)
    )
    return SearchClient(service.search, tools).search
