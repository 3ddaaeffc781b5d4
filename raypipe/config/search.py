"""The keys that say where an agent's searches go."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from raypipe.config.plugin import PluginConfig
from raypipe.config.section import Section, Url, refuse_key

RETRIEVER_KEY, SEARCH_KEY = "RAYPIPE_RETRIEVER_KEY", "RAYPIPE_SEARCH_KEY"
MOST_HITS = 1000
WEB_RESULTS = 10
Prefix = Annotated[str, BeforeValidator(lambda text: text or "")]


class _IndexConfig(Section):
    top_k: int = Field(3, ge=1, le=MOST_HITS)
    max_workers: PositiveInt = 1
    index: str | None = None


class Bm25Config(_IndexConfig):
    kind: Literal["bm25"] = "bm25"


class DenseConfig(_IndexConfig):
    kind: Literal["dense"] = "dense"
    encoder: str = "intfloat/e5-base-v2"
    query_prefix: Prefix = "query: "
    passage_prefix: Prefix = "passage: "
    structure: Literal["flat", "hnsw", "ivfpq"] | None = None  # By default the index's own, or else flat.
    effort: PositiveInt = 128
    gpus: NonNegativeInt = 0


class RemoteConfig(Section):
    kind: Literal["remote"] = "remote"
    url: Url
    key_variable: str | None = None
    top_k: PositiveInt = 3
    batch: PositiveInt = 64
    concurrency: PositiveInt = 2

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, values: Any) -> Any:
        return refuse_key(values, RETRIEVER_KEY)


class WebConfig(Section):
    kind: Literal["web"] = "web"
    provider: Literal["searxng", "serper", "serpapi", "brave", "brightdata"]
    url: Url | None = None
    key_variable: str | None = None
    top_k: int = Field(WEB_RESULTS, ge=1, le=WEB_RESULTS)
    language: str = Field("en", pattern=r"^[a-z]{2,3}(-[a-zA-Z]+)?$")
    country: str = Field("us", pattern=r"^[a-zA-Z]{2}$")
    zone: str = "serp_api1"
    rate: PositiveFloat | None = None
    cache: str | None = None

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
    workers: PositiveInt = 1
    timeout_s: PositiveFloat = 60
    attempts: PositiveInt = 3


class SearchSettings(Section):
    """For the commands that need no whole recipe."""

    retriever: RetrieverConfig = Field(Bm25Config(), discriminator="kind")
