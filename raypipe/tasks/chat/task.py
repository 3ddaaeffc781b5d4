"""The task of `env.kind: chat`."""

from dataclasses import replace
from typing import Any

from raypipe.config.env import ChatEnvConfig
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.services.base import Calls, Service
from raypipe.tasks.answers.retriever import corpus_settings, write_searched_world
from raypipe.tasks.answers.task import AnswerTask
from raypipe.tasks.base import ToolCall
from raypipe.tasks.chat.env import ChatEnv
from raypipe.tasks.chat.toolbox import Toolbox, tool_services
from raypipe.tasks.conversation.conversation import PROBE, Conversation, instructed
from raypipe.tasks.conversation.transcripts import Transcript, plain_messages
from raypipe.tree import Node
from raypipe.util.storage import Folder

_SAMPLE_VALUES = {"integer": 1, "number": 1.5, "boolean": True, "array": [], "object": {}}


class ChatTask(AnswerTask):
    """The agent answers a question, and may call tools first, in the turns of its own chat template."""

    takes_conversations = True

    def services(self, trains: bool = True) -> dict[str, Service]:
        return tool_services(self.recipe) | super().services(trains)

    def check_template(self) -> None:
        config = self.recipe.env
        assert isinstance(config, ChatEnvConfig)
        if config.tools:
            conversation = Conversation(config, Tokenizer.of(self.recipe.model), [PROBE])
            conversation.check_calls(must_list_tools=not config.instructions)

    def write_files(self, folder: Folder) -> None:
        write_searched_world(self.recipe, folder)

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> ChatEnv:
        assert isinstance(self.recipe.env, ChatEnvConfig)
        return ChatEnv(self.recipe.env, tokenizer, Toolbox(self.recipe, tools))

    async def demonstrations(
        self, env: Environment, scripts: list[Transcript], problems: list[Problem]
    ) -> list[list[Node]]:
        """Give each transcript the recipe's tools and instructions, unless it has its own."""
        assert isinstance(env, ChatEnv)
        tools = await env.toolbox.schemas()
        completed = [
            replace(
                each, messages=instructed(each.messages, env.config.instructions), tools=each.tools or tools
            )
            for each in scripts
        ]
        return await super().demonstrations(env, completed, problems)

    async def sample_episode(self, env: Environment, problem: Problem) -> list[Node]:
        assert isinstance(env, ChatEnv)
        turns: list[dict[str, Any]] = []
        if tools := await env.toolbox.schemas():
            turns.append({"role": "assistant", "tool_calls": [_sample_call(tools[0]["function"])]})
            turns.append({"role": "tool", "content": "A sample result."})
        turns.append({"role": "assistant", "content": "A sample answer."})
        return self.sample_conversation(await env.root(problem), plain_messages(turns), tools)

    def tool_calls(self, node: Node) -> list[ToolCall]:
        tools = self.recipe.env_tools
        pure = {name for tool in tools for name in (["search"] if tool.kind == "search" else tool.pure)}
        return [replace(call, is_cached=call.name in pure) for call in super().tool_calls(node)]

    def evaluation_settings(self) -> dict[str, Any]:
        recipe, settings = self.recipe, super().evaluation_settings()
        if any(tool.kind == "python" for tool in recipe.env_tools):
            settings["sandbox"] = recipe.sandbox.model_dump(
                include={"cpu_s", "memory_mb", "file_mb", "packages"}
            )
        if service := tool_services(recipe).get("tools"):
            settings |= service.identity()
        return settings | (corpus_settings(recipe) if recipe.searches else {})


def _sample_call(function: dict[str, Any]) -> dict[str, Any]:
    """Return a call of a tool, with a made-up value for each of its parameters."""
    arguments = {
        name: schema.get("enum", [_SAMPLE_VALUES.get(str(schema.get("type")), "text")])[0]
        for name, schema in function["parameters"].get("properties", {}).items()
        if isinstance(schema, dict)
    }
    return {"name": function["name"], "arguments": arguments}
