"""The service that runs an agent's tools. Only searches go elsewhere, to the retriever."""

import asyncio
import json
from collections.abc import Sequence
from typing import Any

from jsonschema import Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from raypipe.config.recipe import Recipe
from raypipe.config.tools import FunctionsConfig, McpConfig, PythonToolConfig, SearchToolConfig, ToolConfig
from raypipe.models.memory import Memory
from raypipe.services.base import Call, Service
from raypipe.services.grading.service import GradingService
from raypipe.tasks.chat.tools.base import Schema, ToolResult, ToolSet, name_of, one_text, tool_schema
from raypipe.tasks.chat.tools.functions import Functions
from raypipe.tasks.chat.tools.python import Python
from raypipe.tasks.user_code.adapters import plain_text
from raypipe.util import fingerprints
from raypipe.util.concurrency import together
from raypipe.util.errors import InputError, Outage
from raypipe.util.retries import retrying
from raypipe.util.shared_calls import SharedCalls

SEARCH = tool_schema("search", "Search for passages of text.", one_text("query", "What to look for."))


class _Failed(Exception):
    """Carries an error result past the cache, which keeps no failure: its cause may pass."""


class ToolService(Service):
    """Runs the tools of `env.tools`. It is called with an entry's index, a tool's name and JSON arguments."""

    name, topic, tool = "tool", "tools", "tool"

    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._entries = recipe, recipe.env_tools
        has_python = any(isinstance(each, PythonToolConfig) for each in self._entries)
        self._sandbox = GradingService(recipe.sandbox, recipe.tools.attempts) if has_python else None

    def check(self) -> str:
        try:
            listed = asyncio.run(list_tools(self._recipe))
        except Outage as error:
            raise InputError(f"Check env.tools: {error}.") from None
        names = ", ".join(name_of(schema) for schemas in listed for schema in schemas)
        return f"the agent may call {names}" + (
            f"; sandbox: {self._sandbox.check()}" if self._sandbox else ""
        )

    def check_node(self) -> None:
        """Open each entry again, since `check` trusts the schemas that the driver has listed."""
        try:
            for entry in self._entries:
                asyncio.run(retrying(self._recipe.tools.attempts, Outage)(_list, entry, self._recipe))
        except Outage as error:
            raise InputError(f"Check env.tools: {error}.") from None
        self.check()

    def start(self) -> Call:
        self._sets = {
            index: _open(entry, self._recipe)
            for index, entry in enumerate(self._entries)
            if not isinstance(entry, SearchToolConfig)
        }
        shared = SharedCalls(self._call_pure)

        async def call(*request: Any) -> ToolResult:
            try:
                return await (shared(request) if self.may_repeat(*request) else self._call_once(*request))
            except _Failed as failed:
                return failed.args[0]

        return call

    async def close(self) -> None:
        await together(each.close() for each in self._sets.values())

    def identity(self) -> dict[str, str]:
        """Return a hash of the MCP servers' schemas. Like a plug-in's code, they may change on a resume."""
        schemas = [each._schemas for each in self._entries if isinstance(each, McpConfig)]
        return {"mcp_plugin": fingerprints.of_value(schemas)} if schemas else {}

    def cpus(self) -> int:
        """Return the sandbox's cores, and one for any functions and MCP servers that run beside it."""
        runs_users_code = any(
            isinstance(each, FunctionsConfig) or (isinstance(each, McpConfig) and each.command)
            for each in self._entries
        )
        return runs_users_code + (self._sandbox.cpus() if self._sandbox else 0)

    def memory(self) -> Memory:
        return self._sandbox.memory() if self._sandbox else Memory(0)

    def may_repeat(self, *arguments: Any) -> bool:
        index, name, _ = arguments
        return name in _pure(self._entries[index])

    def routing_key(self, *arguments: Any) -> str | None:
        return repr(arguments) if self.may_repeat(*arguments) else None

    async def _call_pure(self, request: tuple[Any, ...]) -> ToolResult:
        result: ToolResult = await retrying(self._recipe.tools.attempts, Outage)(self._call_once, *request)
        if result.is_error:
            raise _Failed(result)
        return result

    async def _call_once(self, index: int, name: str, arguments: str) -> ToolResult:
        result = await self._sets[index].call(name, json.loads(arguments))
        return ToolResult(plain_text(result.text), result.is_error)


async def list_tools(recipe: Recipe) -> list[list[Schema]]:
    """Return the schemas of each entry in `env.tools`, and keep them in the recipe.

    Raise InputError if two tools share a name, or if `pure` names no tool of its entry.
    """
    listed, owners = [], dict[str, str]()
    for index, entry in enumerate(recipe.env_tools):
        key, schemas = f"env.tools.{index}", entry._schemas or await _list(entry, recipe)
        names = [name_of(schema) for schema in schemas]
        for name in names:
            if name in owners:
                raise InputError(
                    f"{owners[name]} and {key} both have a tool `{name}`. Each name must differ."
                )
            owners[name] = key
        if unknown := [name for name in _pure(entry) if name not in names]:
            raise InputError(f"{key}.pure names `{unknown[0]}`, but its tools are {', '.join(names)}.")
        entry._schemas = schemas
        listed.append(schemas)
    return listed


async def _list(entry: ToolConfig, recipe: Recipe) -> list[Schema]:
    if isinstance(entry, SearchToolConfig):
        return [SEARCH]
    tools = _open(entry, recipe)
    try:
        schemas = await tools.schemas()
    finally:
        await tools.close()
    for schema in schemas:
        parameters = schema["function"]["parameters"]
        try:
            validator_for(parameters, Draft202012Validator).check_schema(parameters)
        except SchemaError as error:
            raise InputError(f"The tool `{name_of(schema)}` has an invalid schema: {error.message}") from None
    return schemas


def _open(entry: FunctionsConfig | PythonToolConfig | McpConfig, recipe: Recipe) -> ToolSet:
    if isinstance(entry, PythonToolConfig):
        return Python(recipe.sandbox)
    if isinstance(entry, McpConfig):
        try:
            from raypipe.tasks.chat.tools.mcp_server import McpServer
        except ImportError as error:
            raise InputError(f"An MCP server needs its SDK: pip install 'raypipe[mcp]' ({error}).") from None
        return McpServer(entry, recipe.tools.timeout_s)
    return Functions(entry, recipe.tools.timeout_s)


def _pure(entry: ToolConfig) -> Sequence[str]:
    return () if isinstance(entry, SearchToolConfig) else entry.pure
