"""The task of `env.kind: search`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from raypipe.config.env import SearchEnvConfig
from raypipe.config.recipe import Recipe
from raypipe.models.tokenizer import Tokenizer
from raypipe.problem import Problem
from raypipe.protocols.environment import Environment
from raypipe.services.base import Calls, Service
from raypipe.services.retrieval.service import IndexService
from raypipe.tasks.answers.retriever import corpus_settings, retriever_service, write_searched_world
from raypipe.tasks.answers.task import AnswerTask
from raypipe.tasks.base import ToolCall
from raypipe.tasks.conversation.transcripts import holds_transcripts
from raypipe.tasks.search.cuts import cut_warnings
from raypipe.tasks.search.demonstrations import Script, derive, play, play_all, read_scripts
from raypipe.tasks.search.dialects.search_r1 import SearchR1
from raypipe.tasks.search.env import SearchEnv
from raypipe.tasks.search.prompts import messages_of, prompt_warnings
from raypipe.tree import Node
from raypipe.util.storage import Folder


class SearchTask(AnswerTask):
    """The agent answers a question, and may search first."""

    own_files = f"{AnswerTask.own_files} data.corpus=corpus.jsonl"

    def services(self, trains: bool = True) -> dict[str, Service]:
        return {"retriever": retriever_service(self.recipe)} | super().services(trains)

    def warnings(self, problems: Sequence[Problem], trains: bool = True) -> list[str]:
        recipe, retriever, found = (
            self.recipe,
            retriever_service(self.recipe),
            super().warnings(problems, trains),
        )
        if recipe.index and isinstance(retriever, IndexService) and isinstance(recipe.env, SearchEnvConfig):
            found += cut_warnings(retriever.sample(), recipe.index.top_k, recipe.env, recipe.model.name)
        return found

    def write_files(self, folder: Folder) -> None:
        write_searched_world(self.recipe, folder)

    def read_demonstrations(self, location: str) -> list[Any]:
        if holds_transcripts(location):
            return super().read_demonstrations(location)
        return read_scripts(location, self.recipe.matching)

    def tool_calls(self, node: Node) -> list[ToolCall]:
        return [replace(call, is_cached=True) for call in super().tool_calls(node)]

    def make_env(self, tokenizer: Tokenizer, tools: Calls) -> SearchEnv:
        assert isinstance(self.recipe.env, SearchEnvConfig)
        return SearchEnv(self.recipe.env, tokenizer, tools["retriever"])

    async def demonstrations(
        self, env: Environment, scripts: list[Any], problems: list[Problem]
    ) -> list[list[Node]]:
        assert isinstance(env, SearchEnv) and self.recipe.warm_start
        if scripts and not isinstance(scripts[0], Script):
            return await super().demonstrations(env, scripts, problems)
        if scripts:
            return await play_all(env, scripts)
        recipe, data = self.recipe, self.recipe.data
        share = data.world.search_share if data.world and not data.train else 1.0
        return await derive(env, problems, self.recipe.warm_start, recipe.run.seed, recipe.matching, share)

    async def sample_episode(self, env: Environment, problem: Problem) -> list[Node]:
        assert isinstance(env, SearchEnv)
        return await play(env, Script(replace(problem, answers=("A sample answer",)), ["a sample query"]))

    def evaluation_settings(self) -> dict[str, Any]:
        return super().evaluation_settings() | corpus_settings(self.recipe)

    @staticmethod
    def default_prompt(problem: Problem) -> str:
        messages = messages_of(problem, SearchR1(SearchEnvConfig()))
        return "\n".join(f"{each['role']}: {each['content']}" for each in messages)

    @classmethod
    def problem_warnings(cls, problems: Sequence[Problem], recipe: Recipe | None) -> list[str]:
        config = recipe.env if recipe else SearchEnvConfig()
        assert isinstance(config, SearchEnvConfig)
        return super().problem_warnings(problems, recipe) + prompt_warnings(problems, config)
