"""Keeps the modules and names of earlier releases importable, with a DeprecationWarning.

This file uses only the standard library, since the sandbox imports the package with nothing else installed.
"""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

# From the old `module` or `module:name` to the new. A module's line also covers its submodules and names,
# except for those that have a line of their own.
MOVED = {
    "actors.agent": "actors.serve.agent",
    "actors.cluster": "actors.runtime.cluster",
    "actors.evaluation": "actors.driver.evaluation",
    "actors.evaluator": "actors.driver.evaluator",
    "actors.events": "actors.workers.events",
    "actors.failures": "actors.runtime.failures",
    "actors.generator": "actors.workers.generator",
    "actors.health": "actors.runtime.health",
    "actors.health:twice_if_need_be": "actors.runtime.health:retry_on_actor_death",
    "actors.host": "actors.runtime.host",
    "actors.indexing": "actors.driver.indexing",
    "actors.interruption": "actors.runtime.interruption",
    "actors.judge": "actors.workers.judge",
    "actors.learner": "actors.workers.learner",
    "actors.llm_judge": "actors.serve.replica",
    "actors.llm_judge:JudgeReplica": "actors.serve.replica:Replica",
    "actors.llm_judge:judge_application": "actors.serve.replica:service_application",
    "actors.metrics": "actors.runtime.metrics",
    "actors.pipeline": "actors.driver.pipeline",
    "actors.placement": "actors.runtime.placement",
    "actors.placement:beside_the_driver": "actors.runtime.placement:on_driver_node",
    "actors.placement:unplaced": "actors.runtime.placement:placement_error",
    "actors.pool": "actors.driver.pool",
    "actors.queue": "actors.workers.queue",
    "actors.recovery": "actors.driver.recovery",
    "actors.recovery:Recovery": "actors.driver.recovery:train_with_restarts",
    "actors.retriever": "actors.serve.replica",
    "actors.retriever:Retriever": "actors.serve.replica:Replica",
    "actors.retriever:retriever_application": "actors.serve.replica:service_application",
    "actors.reward_model": "actors.serve.replica",
    "actors.reward_model:RewardReplica": "actors.serve.replica:Replica",
    "actors.reward_model:reward_application": "actors.serve.replica:service_application",
    "actors.roles": "actors.driver.roles",
    "actors.run": "actors.driver.run",
    "actors.served": "actors.serve.client",
    "actors.served:Served": "actors.serve.client:ServeClient",
    "actors.services": "actors.driver.job",
    "actors.services:Services": "actors.driver.ray_job:RayJob",
    "actors.serving": "actors.serve.deployment",
    "actors.serving:settle_in": "actors.serve.deployment:init_replica",
    "actors.tools": "actors.workers.tools",
    "actors.tools:CodeTool": "actors.workers.tools:Tool",
    "actors.tools:SearchTool": "actors.workers.tools:Tool",
    "actors.tools:grade_through": "actors.workers.tools:call_through",
    "actors.tools:search_through": "actors.workers.tools:call_through",
    "actors.trainer": "actors.workers.trainer",
    "actors.trainer:fit": "actors.workers.trainer:Trainer.fit",
    "actors.waiting": "actors.runtime.waiting",
    "actors.waiting:Changes": "asyncio:Condition",
    "actors.waiting:MOST_CALLS": "actors.runtime.waiting:MAX_CONCURRENCY",
    "actors.weight_transfer": "actors.workers.weight_transfer",
    "actors.weights": "actors.workers.weights",
    "raypipe.architectures": "raypipe.models.architectures",
    "raypipe.architectures:cache_numbers_a_token": "raypipe.models.shapes:kv_elements_per_token",
    "raypipe.architectures:head_width": "raypipe.models.shapes:head_dim",
    "raypipe.batching": "raypipe.util.batching",
    "raypipe.buckets": "raypipe.models.buckets",
    "raypipe.cache": "raypipe.util.cache",
    "raypipe.concurrency": "raypipe.util.concurrency",
    "raypipe.config.data:MOST_REPAIRS": "raypipe.config.data:MAX_REPAIRS",
    "raypipe.config.method:CodeEnvConfig": "raypipe.config.env:CodeEnvConfig",
    "raypipe.config.method:EnvConfig": "raypipe.config.env:EnvConfig",
    "raypipe.config.method:Metric": "raypipe.config.method:AnswerMetric",
    "raypipe.config.method:PluginEnvConfig": "raypipe.config.env:PluginEnvConfig",
    "raypipe.config.method:SearchEnvConfig": "raypipe.config.env:SearchEnvConfig",
    "raypipe.config.roles:SandboxConfig": "raypipe.config.sandbox:SandboxConfig",
    "raypipe.config.search:MOST_HITS": "raypipe.config.search:MAX_HITS",
    "raypipe.cores": "raypipe.util.cores",
    "raypipe.cores:in_a_passing_thread": "raypipe.util.cores:run_in_temporary_thread",
    "raypipe.data.checking": "raypipe.commands.data_check",
    "raypipe.data.code": "raypipe.tasks.code",
    "raypipe.data.code.files:holds_code": "raypipe.deprecated:holds_code",
    "raypipe.data.files:passage_from": "raypipe.data.corpus:passage_from",
    "raypipe.data.files:read_corpus": "raypipe.data.corpus:read_corpus",
    "raypipe.data.problem": "raypipe.problem",
    "raypipe.data.problem:CodeTask": "raypipe.problem:CodeSpec",
    "raypipe.data.pulling": "raypipe.commands.data_pull",
    "raypipe.data.splits:check_searchable": "raypipe.deprecated:check_tools",
    "raypipe.data.splits:generated_splits": "raypipe.deprecated:generated_splits",
    "raypipe.data.splits:load_splits": "raypipe.deprecated:load_splits",
    "raypipe.data.splits:read_questions": "raypipe.deprecated:read_questions",
    "raypipe.engines.base": "raypipe.protocols.engine",
    "raypipe.engines.probe:Probe": "raypipe.protocols.engine:Probe",
    "raypipe.envs": "raypipe.tasks",
    "raypipe.envs.base": "raypipe.protocols.environment",
    "raypipe.envs.code": "raypipe.tasks.code.env",
    "raypipe.envs.demonstrations": "raypipe.tasks.search.demonstrations",
    "raypipe.envs.demonstrations:derive_programs": "raypipe.tasks.code.demonstrations:derive_programs",
    "raypipe.envs.dialects": "raypipe.tasks.search.dialects",
    "raypipe.envs.preview": "raypipe.commands.prompt_preview",
    "raypipe.envs.search": "raypipe.tasks.search.env",
    "raypipe.envs.search:Search": "raypipe.services.search.client:Search",
    "raypipe.errors": "raypipe.util.errors",
    "raypipe.evaluation.comparison": "raypipe.commands.compare.comparison",
    "raypipe.evaluation.comparison_views": "raypipe.commands.compare.views",
    "raypipe.evaluation.comparison_views:figure_rows": "raypipe.commands.compare.views:metric_rows",
    "raypipe.evaluation.metrics:CODE_LABELS": "raypipe.deprecated:CODE_LABELS",
    "raypipe.evaluation.metrics:LABELS": "raypipe.deprecated:LABELS",
    "raypipe.evaluation.metrics:mean_correctness": "raypipe.tasks.answers.rewards:mean_correctness",
    "raypipe.evaluation.metrics:pass_at_k": "raypipe.tasks.code.metrics:pass_at_k",
    "raypipe.evaluation.metrics:require_figures": "raypipe.evaluation.metrics:require_results",
    "raypipe.evaluation.predictions:predict": "raypipe.deprecated:predict",
    "raypipe.evaluation.programs": "raypipe.tasks.code.evaluation",
    "raypipe.evaluation.scoring": "raypipe.commands.score",
    "raypipe.evaluation.tables:shown_names": "raypipe.deprecated:shown_names",
    "raypipe.evaluation.tables:write_estimate": "raypipe.deprecated:write_estimate",
    "raypipe.expansion.thompson": "raypipe.tasks.code.thompson",
    "raypipe.fingerprints": "raypipe.util.fingerprints",
    "raypipe.fingerprints:of_corpus": "raypipe.data.fingerprints:of_corpus",
    "raypipe.fingerprints:of_problems": "raypipe.data.fingerprints:of_problems",
    "raypipe.formats": "raypipe.util.formats",
    "raypipe.grading": "raypipe.services.grading",
    "raypipe.grading.samples": "raypipe.commands.grade",
    "raypipe.http": "raypipe.util.http",
    "raypipe.http_server": "raypipe.util.http_server",
    "raypipe.http_server:MOST_BYTES": "raypipe.util.http_server:MAX_BYTES",
    "raypipe.hub": "raypipe.models.hub",
    "raypipe.judging": "raypipe.services.judging",
    "raypipe.judging.base:Case": "raypipe.protocols.judge:Case",
    "raypipe.judging.base:Judge": "raypipe.protocols.judge:Judge",
    "raypipe.judging.base:judged": "raypipe.evaluation.verdicts:judged",
    "raypipe.judging.base:verdict_without_judge": "raypipe.evaluation.verdicts:verdict_without_judge",
    "raypipe.judging.service": "raypipe.services.judging.judge",
    "raypipe.latex": "raypipe.util.latex",
    "raypipe.learning.packing:weigh": "raypipe.learning.loss:weigh",
    "raypipe.learning.zero:place_frozen": "raypipe.learning.sharding:place_frozen",
    "raypipe.local_tools": "raypipe.deprecated",
    "raypipe.lora": "raypipe.models.lora",
    "raypipe.method": "raypipe.deprecated",
    "raypipe.method:method_name": "raypipe.reporting.labels:method_name",
    "raypipe.model_checks": "raypipe.models.checks",
    "raypipe.models:load_model": "raypipe.models.loading:load_model",
    "raypipe.models:load_outline": "raypipe.models.loading:load_meta_model",
    "raypipe.models:pick_device": "raypipe.models.loading:pick_device",
    "raypipe.models:pick_dtype": "raypipe.models.loading:pick_dtype",
    "raypipe.plugins.adapters": "raypipe.tasks.user_code.adapters",
    "raypipe.plugins.adapters:PluginEnv": "raypipe.tasks.plugin.env:PluginEnv",
    "raypipe.plugins.episode": "raypipe.tasks.user_code.episode",
    "raypipe.plugins.loading": "raypipe.tasks.user_code.loading",
    "raypipe.programs": "raypipe.util.programs",
    "raypipe.programs:code_in": "raypipe.tasks.code.replies:code_in",
    "raypipe.retries": "raypipe.util.retries",
    "raypipe.retrieval": "raypipe.services.retrieval",
    "raypipe.retrieval.recall": "raypipe.commands.recall",
    "raypipe.retrieval.server:MOST_HITS_IN_ALL": "raypipe.services.retrieval.server:MAX_TOTAL_HITS",
    "raypipe.retrieval.server:MOST_QUERIES": "raypipe.services.retrieval.server:MAX_QUERIES",
    "raypipe.reward_model": "raypipe.services.reward_model",
    "raypipe.reward_model.candidates": "raypipe.tasks.code.labelling",
    "raypipe.reward_model.candidates:Labelled": "raypipe.services.reward_model.fitting:Labelled",
    "raypipe.reward_model.candidates:collect": "raypipe.commands.fit_reward:collect",
    "raypipe.reward_model.command": "raypipe.commands.fit_reward",
    "raypipe.reward_model.fitting:FEWEST_PROBLEMS": "raypipe.services.reward_model.fitting:MIN_PROBLEMS",
    "raypipe.rewards": "raypipe.tasks",
    "raypipe.rewards.answers": "raypipe.tasks.answers.rewards",
    "raypipe.rewards.base": "raypipe.protocols.reward",
    "raypipe.rewards.boundary": "raypipe.tasks.answers.boundary",
    "raypipe.rewards.code": "raypipe.tasks.code.rewards",
    "raypipe.rewards.codebleu": "raypipe.tasks.code.codebleu",
    "raypipe.rewards.matching": "raypipe.data.matching",
    "raypipe.runs": "raypipe.launch",
    "raypipe.runs.agent_settings": "raypipe.launch.agent_settings",
    "raypipe.runs.batch_metrics": "raypipe.reporting.batch_metrics",
    "raypipe.runs.batch_metrics:batch_metrics": "raypipe.deprecated:batch_metrics",
    "raypipe.runs.chatter": "raypipe.reporting.logs",
    "raypipe.runs.chatter:chatter_to_log": "raypipe.reporting.logs:redirect_to_log",
    "raypipe.runs.checkpoints": "raypipe.store.checkpoints",
    "raypipe.runs.claim": "raypipe.store.claim",
    "raypipe.runs.closing": "raypipe.commands.closing",
    "raypipe.runs.directory": "raypipe.store.directory",
    "raypipe.runs.display": "raypipe.reporting.display",
    "raypipe.runs.eval_inputs": "raypipe.launch.eval_inputs",
    "raypipe.runs.guards": "raypipe.reporting.collapse",
    "raypipe.runs.inputs": "raypipe.launch.inputs",
    "raypipe.runs.inputs:check_index": "raypipe.deprecated:check_tools",
    "raypipe.runs.inputs:check_tools": "raypipe.deprecated:check_tools",
    "raypipe.runs.labels": "raypipe.reporting.labels",
    "raypipe.runs.layout": "raypipe.launch.layout",
    "raypipe.runs.memory": "raypipe.commands.memory",
    "raypipe.runs.memory:judge_memory": "raypipe.services.judging.service:JudgeService.memory",
    "raypipe.runs.memory:retriever_memory": "raypipe.services.retrieval.service:IndexService.memory",
    "raypipe.runs.memory:reward_model_memory": "raypipe.services.reward_model.service:RewardModelService.memory",
    "raypipe.runs.mlflow_store": "raypipe.reporting.mlflow_store",
    "raypipe.runs.mlflow_store:register_model": "raypipe.reporting.mlflow_registry:register_model",
    "raypipe.runs.plan": "raypipe.commands.plan",
    "raypipe.runs.portable": "raypipe.launch.portable",
    "raypipe.runs.record": "raypipe.launch.record",
    "raypipe.runs.replay": "raypipe.commands.replay",
    "raypipe.runs.restoring": "raypipe.launch.restoring",
    "raypipe.runs.resuming": "raypipe.launch.resuming",
    "raypipe.runs.retention": "raypipe.launch.retention",
    "raypipe.runs.stored": "raypipe.store.stored",
    "raypipe.runs.submitted": "raypipe.launch.submitted",
    "raypipe.runs.traces": "raypipe.reporting.traces",
    "raypipe.runs.tracking": "raypipe.reporting.tracking",
    "raypipe.sandbox": "raypipe.services.sandbox",
    "raypipe.search": "raypipe.services.search",
    "raypipe.search.choice": "raypipe.deprecated",
    "raypipe.secrets": "raypipe.util.secrets",
    "raypipe.seeds": "raypipe.util.seeds",
    "raypipe.shared_calls": "raypipe.util.shared_calls",
    "raypipe.storage": "raypipe.util.storage",
    "raypipe.storage:encoding_of": "raypipe.util.decoding:encoding_of",
    "raypipe.storage:read_text": "raypipe.util.decoding:read_text",
    "raypipe.text": "raypipe.models.tokenizer",
    "raypipe.text:Codec": "raypipe.models.tokenizer:Tokenizer",
    "raypipe.tree:cost_of": "raypipe.deprecated:cost_of",
    "raypipe.using": "raypipe.commands.using",
    "raypipe.using.questions:MOST_CHARACTERS": "raypipe.commands.using.questions:MAX_CHARACTERS",
    "raypipe.using.questions:problem_of": "raypipe.deprecated:problem_of",
    "raypipe.viewing": "raypipe.reporting.viewing",
    "raypipe.viewing.pages:Block": "raypipe.reporting.viewing.blocks:Block",
    "raypipe.viewing.pages:comparison_page": "raypipe.commands.compare.page:comparison_page",
}

_LOST_NAMES = {old.partition(":")[0] for old in MOVED if ":" in old}


def _new_module(name: str) -> str | None:
    """Return where a module is now, or None if it has not moved."""
    parent, _, last = name.rpartition(".")
    if name in MOVED or not parent:
        return MOVED.get(name)
    new_parent = _new_module(parent)
    return new_parent and f"{new_parent}.{last}"


def _warn(old: str, new: str, stacklevel: int) -> None:
    advice = "raypipe.tasks.families.make_task" if new.startswith("raypipe.deprecated") else new
    warnings.warn(f"{old} is deprecated: use {advice}.", DeprecationWarning, stacklevel=stacklevel + 1)


class _OldModule(ModuleType):
    """A module that has moved or lost names, and looks them up where they are now."""

    def __getattr__(self, name: str) -> Any:
        if new := MOVED.get(f"{self.__name__}:{name}"):
            _warn(f"{self.__name__}.{name}", new.replace(":", "."), stacklevel=2)
            return pkgutil.resolve_name(new)
        raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        """Set a name in the new module too, so that patching the old one has its effect."""
        super().__setattr__(name, value)
        module = _new_module(self.__name__)
        if module and not name.startswith("__") and not isinstance(value, _OldModule):
            setattr(importlib.import_module(module), name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by name, as cloudpickle does with the ordinary modules that a plug-in uses."""
        return importlib.import_module, (self.__name__,)


class _Forwarder:
    """The loader of a module that has moved."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        new = str(_new_module(module.__name__))
        _warn(module.__name__, new, stacklevel=2)
        for name, value in vars(importlib.import_module(new)).items():
            # A submodule must be imported under its old name, or its renamed names would be missed.
            is_submodule = isinstance(value, ModuleType) and value.__name__ == f"{new}.{name}"
            if not (name.startswith("__") or is_submodule or f"{module.__name__}:{name}" in MOVED):
                vars(module)[name] = value


class _SourceLoader(SourceFileLoader):
    """The loader of a module that is still in place, but has lost names."""

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OldModule(spec.name)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if new := _new_module(name):
            forwarder: Any = _Forwarder()
            return ModuleSpec(name, forwarder, is_package=True) if find_spec(new) else None
        if name in _LOST_NAMES and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _SourceLoader(name, str(spec.origin))
            return spec
        return None


def install() -> None:
    """Make the old names importable in this process."""
    sys.meta_path.insert(0, _Finder())
