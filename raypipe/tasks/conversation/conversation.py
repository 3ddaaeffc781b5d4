"""Gives the model, at each turn, the tokens that its chat template would give it in production."""

from collections.abc import Sequence
from typing import Any

from raypipe.config.env import EnvConfig
from raypipe.models.thoughts import END_OF_THOUGHT
from raypipe.models.tokenizer import Tokenizer
from raypipe.protocols.environment import Outcome, prompt_node
from raypipe.tasks.conversation.syntaxes import Message
from raypipe.tasks.conversation.turns import Turn, TurnParser, tool_call
from raypipe.tree import Node, shared_length, tokens_of
from raypipe.util.errors import InputError

PROBE = {  # a tool, with which to try a template
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": "Repeats a text.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}},
    },
}
_QUESTION: Message = {"role": "user", "content": "Hello"}
_ANSWER: Message = {"role": "assistant", "content": "Hello"}


class Conversation:
    """Turns chat messages into nodes. It keeps no state: each node's `info` holds the `messages` it added."""

    def __init__(self, config: EnvConfig, tokenizer: Tokenizer, tools: Sequence[dict[str, Any]] = ()) -> None:
        self.config, self.tokenizer, self.tools = config, tokenizer, list(tools)
        self._thinks = getattr(config, "think", True)
        self.parser = TurnParser(tokenizer, self.tools)
        self.syntax = self.parser.syntax
        # A base model's own end-of-text token is not the one with which the template ends a turn.
        special = {id_ for id_, token in tokenizer.pretrained.added_tokens_decoder.items() if token.special}
        samples = [_ANSWER, _calling("probe")] if self.tools and self.syntax.calls else [_ANSWER]
        self._ends = set(tokenizer.eos_ids)
        for sample in samples if tokenizer.pretrained.chat_template else ():
            self._ends.update([id_ for id_ in self.encode([_QUESTION, sample], False) if id_ in special][-1:])
        self.stop = tuple(tokenizer.decode([id_]) for id_ in sorted(self._ends - tokenizer.eos_ids))

    def root(self, messages: Sequence[Message], info: dict[str, Any]) -> Node:
        """Return the node of a prompt. Raise UnfitProblem if no action could follow it."""
        return prompt_node(self.encode(list(messages)), info | {"messages": list(messages)}, self.config)

    def read(self, path: list[Node], action_ids: list[int]) -> Turn:
        """Parse the action that was sampled after `path`."""
        is_cut = len(action_ids) >= self.config.max_action_tokens
        return self.parse(tokens_of(path), action_ids, len(path), is_cut)

    def parse(
        self, prompt: list[int], action_ids: list[int], number: int, is_full: bool, stop: Sequence[str] = ()
    ) -> Turn:
        """Parse an action, less the `stop` string that ended it. `is_full` says that it had no more room."""
        has_ended = bool(action_ids) and action_ids[-1] in self._ends
        decode, length = self.tokenizer.decode, len(action_ids) - has_ended
        text, ending = decode(action_ids[:length]), decode(action_ids[length:])
        if stop and not has_ended:  # It ends in the last token. An earlier one can only be in a thought.
            last = len(decode(action_ids[:-1]).rstrip("\ufffd"))
            places = (text.find(each, max(0, last - len(each) + 1)) for each in stop)
            text = text[: min((place for place in places if place >= 0), default=len(text))]
        return self.parser.parse(decode(prompt), text, ending, number, is_full and not has_ended)

    def end(self, turn: Turn, info: dict[str, Any], limit: str | None = None) -> Outcome:
        """Return the outcome of an episode's last turn."""
        noted = {"well_formed": turn.well_formed} | info | {"messages": [turn.message]}
        return Outcome(noted, done=True, limit=limit)

    def reply(
        self,
        path: list[Node],
        action_ids: list[int],
        turn: Turn,
        messages: Sequence[Message],
        info: dict[str, Any],
    ) -> Outcome:
        """Return the outcome of a turn that `messages` follow, or that ends at the context's limit."""
        shown = [self.cut(message) for message in messages]
        history = messages_of(path)
        rendered = self.encode([*history, turn.message, *shown])
        context = tokens_of(path) + action_ids
        if (suffix := self.suffix(self.encode(history), action_ids, rendered)) is not None:
            kept, observation = len(context), suffix
        else:
            kept = shared_length(context, rendered)
            observation = rendered[kept:]
        if kept + len(observation) + self.config.max_action_tokens > self.config.max_context_tokens:
            return self.end(turn, info, "context_limit")
        noted = {"well_formed": turn.well_formed} | info
        noted |= {"messages": [turn.message, *shown], "truncated": shown != list(messages)}
        return Outcome(noted, observation, context_kept=kept if kept < len(context) else None)

    def write(self, path: list[Node], message: Message) -> list[int]:
        """Return the action with which the model would write an assistant's message after `path`."""
        history, tokenizer, (opening, closing) = messages_of(path), self.tokenizer, self.syntax.thought
        prompt = self.encode(history)
        is_open = tokenizer.decode(prompt[-32:]).rstrip().endswith(opening)
        ids = self._after(prompt, self.encode([*history, message], False))
        if ids is None and not is_open:  # The message may change earlier ones, as gpt-oss's answer does.
            ids = self._after(self.encode([_QUESTION]), self.encode([_QUESTION, message], False))
        if ids is None:  # The prompt opens or closes a thought, which a finished turn does not show that way.
            bare = {key: value for key, value in message.items() if key != "reasoning_content"}
            whole = self.encode([*history, bare], False)
            ids = self._after(prompt, whole) or whole[shared_length(prompt, whole) :]
            if is_open:
                ending = END_OF_THOUGHT if closing in END_OF_THOUGHT else closing
                thought = tokenizer.encode(message.get("reasoning_content", ""))
                ids = thought + tokenizer.pretrained.encode(ending, add_special_tokens=False) + ids
        return self._until_end(ids) or [*ids, tokenizer.pretrained.eos_token_id]

    def opening_of_call(self, name: str) -> list[int]:
        """Return the tokens that begin every call of the tool `name`, or of any tool if that is empty."""
        path = [Node(observation_ids=self.encode([_QUESTION]), info={"messages": [_QUESTION]})]
        one, other = (_calling(name or "alpha"), _calling(name or "omega", {}))
        first, second = self.write(path, one), self.write(path, other)
        return first[: shared_length(first, second)]

    def cut(self, message: Message) -> Message:
        """Return a message with no more than `max_observation_tokens` of its content."""
        limit = self.config.max_observation_tokens
        if len(ids := self.tokenizer.encode_start(message["content"], limit + 1)) <= limit:
            return message
        return message | {"content": self.tokenizer.decode(ids[:limit]).rstrip("\ufffd")}

    def check_calls(self, must_list_tools: bool = True) -> None:
        """Raise InputError unless the template shows the tools, and writes calls that can be read back."""
        name = self.tools[0]["function"]["name"]
        fix = "Set model.chat_template to one that does, such as shipped:templates/chatml-tools.jinja."
        path = [Node(observation_ids=self.encode([_QUESTION]), info={"messages": [_QUESTION]})]
        is_listed = name in self.tokenizer.decode(path[0].observation_ids)
        if not is_listed and not self.syntax.calls:
            raise InputError(f"The chat template has no tools: it does not show them to the model. {fix}")
        calls = self.read(path, self.write(path, _calling(name))).calls
        if [(call.name, call.arguments) for call in calls] != [(name, {"text": "Hello"})]:
            raise InputError(
                f"The chat template does not write tool calls in a syntax that raypipe can read. {fix} "
                "Or add a `response_template` to the model's tokenizer_config.json."
            )
        if must_list_tools and not is_listed:
            raise InputError(
                f"The chat template writes tool calls, but does not show the tools to the model. {fix} "
                "Or describe the tools in env.instructions."
            )

    def encode(self, messages: list[Message], add_generation_prompt: bool = True) -> list[int]:
        """Return the tokens of some messages, with the tools, as the template writes them."""
        adapted = self.syntax.adapt(messages)
        return self.tokenizer.encode_prompt(adapted, self._thinks, self.tools, add_generation_prompt)

    def suffix(self, prompt: list[int], action_ids: list[int], rendered: list[int]) -> list[int] | None:
        """Return what the template adds after an action, or None if it changes more than white space."""
        added = self._after(prompt, rendered) or []
        if not (written := self._until_end(added)):
            return None
        if not self._ends.intersection(action_ids[-1:]):  # The template ends a turn that the model did not.
            written = written[:-1]
        ours, theirs = ("".join(self.tokenizer.decode(ids).split()) for ids in (action_ids, written))
        return added[len(written) :] if ours == theirs else None

    def _after(self, start: list[int], whole: list[int]) -> list[int] | None:
        """Return the tokens of `whole` that follow the text of `start`, or None if it begins otherwise."""
        shared, decode = shared_length(start, whole), self.tokenizer.decode
        if shared == len(start):
            return whole[shared:]
        # One token may span the boundary, as when two line breaks meet.
        rest, spanning = decode(start[shared:]), decode(whole[shared : shared + 1])
        if not spanning.startswith(rest):
            return None
        return self.tokenizer.encode(spanning[len(rest) :]) + whole[shared + 1 :]

    def _until_end(self, ids: list[int]) -> list[int]:
        """Return the tokens up to and with the first that ends a turn, or none if no token does."""
        return ids[: next((index + 1 for index, id_ in enumerate(ids) if id_ in self._ends), 0)]


def instructed(messages: list[Message], instructions: str | None) -> list[Message]:
    """Return the messages with the instructions first, unless they have a system message."""
    if not instructions or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": instructions}, *messages]


def messages_of(path: list[Node]) -> list[Message]:
    """Return the whole conversation of a path."""
    return [message for node in path for message in node.info["messages"]]


def _calling(name: str, arguments: dict[str, Any] | None = None) -> Message:
    call = tool_call("call00000", name, {"text": "Hello"} if arguments is None else arguments)
    return {"role": "assistant", "content": "", "tool_calls": [call]}
