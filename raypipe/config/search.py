"""The keys that say where an agent's searches go."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raypipe.config.plugin import PluginConfig
from raypipe.config.section import Section, Url, refuse_key

RETRIEVER_KEY, SEARCH_KEY = "RAYPIPE_RETRIEVER_KEY", "RAYPIPE_SEARCH_KEY"
MAX_HITS = 1000
WEB_RESULTS = 10
Prefix = Annotated[str, BeforeValidator(lambda text: text or "")]


class _IndexConfig(Section):
    top_k: int = Field(3, ge=1, le=MAX_HITS)  # passages for each search
    max_workers: PositiveInt = 1  # the most replicas that serve the index
    # a built index, or for `dense` a FAISS file; if null, one is built from `data.corpus`
    index: str | None = None
    # the most words in a passage that is cut from a document; if null, the index's own, or else 100
    passage_words: PositiveInt | None = None
    version: int = Field(2, ge=1, le=2)  # the rules that a new index is built by; see docs/search.md#versions


class Bm25Config(_IndexConfig):
    kind: Literal["bm25"] = "bm25"  # a keyword index that the run serves; see docs/search.md#indexes


class DenseConfig(_IndexConfig):
    kind: Literal["dense"] = "dense"  # a FAISS index that the run serves
    encoder: str = "intfloat/e5-base-v2"  # a folder or a hub name
    query_prefix: Prefix = "query: "  # put before each query that is encoded
    passage_prefix: Prefix = "passage: "  # put before each passage that is encoded
    structure: Literal["flat", "hnsw", "ivfpq"] | None = None  # if null, the index's own, or else `flat`
    effort: PositiveInt = 128  # efSearch for `hnsw`; the lists probed for `ivfpq`
    gpus: NonNegativeInt = 0  # GPUs that each replica shards a flat index over


class RemoteConfig(Section):
    kind: Literal["remote"] = "remote"  # your own server; see docs/web.md#your-own-server
    url: Url  # a server with Search-R1's protocol or FlashRAG's
    key_variable: str | None = None  # the variable that holds the key; if null, `RAYPIPE_RETRIEVER_KEY`
    top_k: PositiveInt = 3  # passages for each search
    batch: PositiveInt = 64  # the most queries in one request
    concurrency: PositiveInt = 2  # requests at once from each tool

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, values: Any) -> Any:
        return refuse_key(values, RETRIEVER_KEY)


class WebConfig(Section):
    kind: Literal["web"] = "web"  # a search provider; see docs/web.md#web-search
    provider: Literal["searxng", "serper", "serpapi", "brave", "brightdata"]  # whose API is called
    url: Url | None = None  # replaces the provider's address; `searxng` needs one
    key_variable: str | None = None  # the variable that holds the key; if null, `RAYPIPE_SEARCH_KEY`
    top_k: int = Field(WEB_RESULTS, ge=1, le=WEB_RESULTS)  # snippets for each search
    language: str = Field("en", pattern=r"^[a-z]{2,3}(-[a-zA-Z]+)?$")  # the results' language, as a code
    country: str = Field("us", pattern=r"^[a-zA-Z]{2}$")  # the results' country, as two letters
    zone: str = "serp_api1"  # for `brightdata`: your zone
    # searches a second, over all who share the cache; if null, the provider's default
    rate: PositiveFloat | None = None
    cache: str | None = None  # a SQLite file or `redis://...`; if null, `$RAYPIPE_HOME/searches.db`

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, values: Any) -> Any:
        return refuse_key(values, SEARCH_KEY)

    @model_validator(mode="after")
    def _has_its_address(self) -> Self:
        if self.provider == "searxng" and not self.url:
            raise ValueError("SearXNG is your own server: set retriever.url")
        return self


IndexConfig = Bm25Config | DenseConfig
RetrieverConfig = IndexConfig | RemoteConfig | WebConfig | PluginConfig


class ToolsConfig(Section):
    workers: PositiveInt = 1  # how many there are
    # whether those that compute are spread over a cluster's nodes; see docs/tools.md#tools-on-other-nodes
    spread: bool = False
    timeout_s: PositiveFloat = 60  # for one try of a search or a tool; the sandbox has its own time limit
    attempts: PositiveInt = 3  # tries of a search, a pure tool or a failing sandbox, before an outage


class SearchSettings(Section):
    """For the commands that need no whole recipe."""

    retriever: RetrieverConfig = Field(Bm25Config(), discriminator="kind")  # as in a recipe
