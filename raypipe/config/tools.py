"""The entries of `env.tools`: the functions that an agent may call."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator

from raypipe.config.plugin import Command, PluginFile
from raypipe.config.section import Section, Url, refuse_key

Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class _Entry(Section):
    # Its tools' schemas, once they have been listed. They travel to the workers, so all prompts agree.
    _schemas: list[dict[str, Any]] | None = PrivateAttr(None)


class SearchToolConfig(_Entry):
    kind: Literal["search"] = "search"  # the tool `search`, which the `retriever` section configures


class PythonToolConfig(_Entry):
    kind: Literal["python"] = "python"  # the tool `python`, which the `sandbox` section configures
    pure: Names = []  # `[python]` if equal programs may share one result


class FunctionsConfig(PluginFile, _Entry):
    pure: Names = []  # the tools whose equal calls may share one result; see docs/tools.md#pure-tools


class McpConfig(_Entry):
    kind: Literal["mcp"] = "mcp"  # the tools of an MCP server; see docs/tools.md#mcp-servers
    command: Command = []  # the program and its arguments, for a server on standard input and output
    variables: Names = []  # the names of the environment variables that `command` is given
    url: Url | None = None  # the address of a server that speaks streamable HTTP
    key_variable: str | None = None  # the variable that holds the key for `url`; if null, none is sent
    only: Names = []  # the tools that the agent is offered; if empty, all
    pure: Names = []  # the tools whose equal calls may share one result; see docs/tools.md#pure-tools

    @model_validator(mode="before")
    @classmethod
    def _holds_no_key(cls, values: Any) -> Any:
        return refuse_key(values, "a variable that `variables` lists")

    @model_validator(mode="after")
    def _names_one_server(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("an MCP server needs either `command` or `url`")
        if self.variables if self.url else self.key_variable:
            raise ValueError("`variables` goes with `command`, and `key_variable` with `url`")
        if not all(name.isidentifier() and name.isupper() for name in self.variables):
            raise ValueError("`variables` lists upper-case names, and their values stay in the environment")
        return self


ToolConfig = Annotated[
    SearchToolConfig | PythonToolConfig | FunctionsConfig | McpConfig, Field(discriminator="kind")
]
