"""Converting between text and token ids, and writing a chat in the model's template."""

import json
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from raypipe.models import neutral_template, thoughts
from raypipe.models.hub import fetch_model, fetch_tokenizer
from raypipe.util.errors import InputError, first_line

if TYPE_CHECKING:
    from raypipe.config.roles import ModelConfig

Messages = Sequence[Mapping[str, Any]]
Tools = Sequence[Mapping[str, Any]] | None

_CHARACTERS_PER_TOKEN = 8  # more than most text has, so that one try is usually enough
_UNSTABLE_TOKENS = 64  # how far back from a cut the tokens may differ from those of the whole text
_TODAY = datetime(2024, 7, 26)  # the date in Llama 3.1's template; the real one would change prompts daily
# Tags that the model writes itself. Instructions name them, so there they keep any token of their own.
_WRITTEN_TAGS = {thoughts.OPEN, thoughts.CLOSE, "<tool_call>", "</tool_call>"}
# Text that spells a control token goes through the template with this around it, and after its first
# character. Digits survive `tojson` and every change of case, and no text can guess them.
_MARK = str(10**30 + secrets.randbelow(10**30))
_MARKED = re.compile(f"{_MARK}(.+?{_MARK}.*?){_MARK}", re.DOTALL)


class Tokenizer:
    """A model's tokenizer, wrapped so that untrusted text is never encoded as a control token."""

    def __init__(
        self,
        model_name: str,
        template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        new_tokens: Sequence[str] = (),
    ) -> None:
        """`new_tokens` are control tokens for `template`, the last of which ends a turn.

        The model cannot read them, so its weights are then not fetched.
        """
        from transformers import AutoTokenizer  # It takes seconds to import.

        folder = fetch_tokenizer(model_name) if new_tokens else fetch_model(model_name)
        try:
            self.pretrained: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot load the tokenizer of {model_name}: {error}") from None
        if not self.pretrained.encode("a", add_special_tokens=False):
            raise InputError(f"The model {model_name} has no tokenizer files.")
        if new_tokens:
            self.pretrained.add_tokens(list(new_tokens), special_tokens=True)
            self.pretrained.eos_token = new_tokens[-1]
        eos_ids = [self.pretrained.eos_token_id]
        for listed in [] if new_tokens else _listed_end_tokens(folder):
            eos_ids += listed if isinstance(listed, list) else [listed]
        self.eos_ids = frozenset(eos_id for eos_id in eos_ids if eos_id is not None)
        self._template_name = f"The chat template of {model_name}"
        self._template_kwargs = dict(template_kwargs or {})
        if template is not None:
            self.pretrained.chat_template, self._template_name = template, "model.chat_template"
            self.pretrained.response_template = None  # It reads the turns of the model's own template.
        source = str(self.pretrained.chat_template)
        self.is_reasoning = thoughts.OPEN in source or thoughts.CLOSE in source
        added = self.pretrained.added_tokens_decoder.values()
        special = [str(token) for token in added if token.special]
        markers = [str(token) for token in added if not token.special and _is_marker(str(token), source)]
        self._unwritten_marker = _any_of(each for each in markers if each not in _WRITTEN_TAGS)
        self._marker, self._control = _any_of(markers), _any_of([*special, *markers])
        self._unwritten_control = _any_of([*special, *(m for m in markers if m not in _WRITTEN_TAGS)])

    @classmethod
    def of(cls, config: "ModelConfig") -> Self:
        """Return the tokenizer of a recipe's model, with the recipe's chat template and its arguments."""
        from raypipe.models.chat_template import template_of  # The engines must import without pydantic.

        if config.endpoint:
            return cls(config.name, neutral_template.TEMPLATE, new_tokens=neutral_template.TOKENS)
        return cls(config.name, template_of(config), config.chat_template_kwargs)

    def encode(self, text: str) -> list[int]:
        return self._encode_plain(text, self._unwritten_marker)

    def encode_start(self, text: str, count: int) -> list[int]:
        """Return the first `count` tokens of a text, without encoding all of a long one."""
        wanted = count + _UNSTABLE_TOKENS
        length = wanted * _CHARACTERS_PER_TOKEN
        while len(ids := self.encode(text[:length])) < wanted and length < len(text):
            length *= 4
        return ids[:count]

    def decode(self, ids: Sequence[int]) -> str:
        return self.pretrained.decode(ids, clean_up_tokenization_spaces=False)

    def decode_action(self, ids: Sequence[int]) -> str:
        """Decode an action, without its final end-of-text token if it has one."""
        return self.decode(ids[:-1] if ids and ids[-1] in self.eos_ids else ids)

    def render_chat(
        self, messages: Messages, tools: Tools = None, add_generation_prompt: bool = True, **options: Any
    ) -> str:
        """Return a chat as the template writes it. Raise InputError if the template fails on it.

        `options` are the template's arguments, and `model.chat_template_kwargs` overrides them.
        """
        return self._render_marked(messages, tools, add_generation_prompt, options).replace(_MARK, "")

    def encode_chat(
        self, messages: Messages, tools: Tools = None, add_generation_prompt: bool = True, **options: Any
    ) -> list[int]:
        """Return the ids of `render_chat`'s text. Only the template's own text becomes control tokens."""
        rendered = self._render_marked(messages, tools, add_generation_prompt, options)
        if self.pretrained.chat_template is None:
            return self.pretrained.encode(rendered, split_special_tokens=True)
        ids: list[int] = []
        for index, piece in enumerate(_MARKED.split(rendered)):
            is_marked = index % 2 == 1
            ids += (
                self._encode_plain(piece.replace(_MARK, ""), self._marker)
                if is_marked
                else self.pretrained.encode(piece, add_special_tokens=False)
            )
        return ids

    def check_template(self) -> None:
        """Raise InputError unless the template can write a user's message."""
        if "the question" not in self.render_chat([{"role": "user", "content": "the question"}]):
            raise InputError(f"{self._template_name} leaves out the text of `messages`.")

    def encode_prompt(
        self, messages: Messages, think: bool, tools: Tools = None, add_generation_prompt: bool = True
    ) -> list[int]:
        """Return a chat's prompt. Without `think`, the model's next token is not part of a thought."""
        if think:
            return self.encode_chat(messages, tools, add_generation_prompt)
        ids = self.encode_chat(messages, tools, add_generation_prompt, enable_thinking=False)
        is_open = self.opens_thought(ids)  # Some templates have no such switch.
        return ids + self.encode(thoughts.END_OF_THOUGHT) if is_open else ids

    def opens_thought(self, prompt_ids: Sequence[int]) -> bool:
        """Return whether a prompt ends by opening a thought, which the model then only closes."""
        return self.is_reasoning and self.decode(prompt_ids[-32:]).rstrip().endswith(thoughts.OPEN)

    def decode_turn(self, prompt_ids: Sequence[int], action_ids: Sequence[int]) -> str:
        """Decode an action, with the opening tag of its thought even if the template wrote that."""
        text = self.decode_action(action_ids)
        return thoughts.with_opening(text) if self.opens_thought(prompt_ids) else text

    def is_only_in_thought(self, text: str, prompt_ids: Sequence[int], action_ids: Sequence[int]) -> bool:
        """Return whether a reasoning model wrote `text` only inside its thought, where it is no action."""
        if not self.is_reasoning or thoughts.CLOSE in text:
            return False
        return text not in thoughts.after_thought(self.decode_turn(prompt_ids, action_ids))

    def _encode_plain(self, text: str, markers: re.Pattern[str]) -> list[int]:
        """Encode special tokens and `markers` as text. The library does so only for the special ones."""
        cuts = [0, *(found.start() + 1 for found in markers.finditer(text)), len(text)]
        encode = self.pretrained.encode
        return [
            token
            for start, end in pairwise(cuts)
            for token in encode(text[start:end], add_special_tokens=False, split_special_tokens=True)
        ]

    def _render_marked(self, messages: Messages, tools: Tools, is_open: bool, options: dict[str, Any]) -> str:
        if self.pretrained.chat_template is None:
            if tools:
                raise InputError("The model has no chat template to show tools in. Set model.chat_template.")
            return "\n".join(message["content"] for message in messages)
        if messages and messages[0]["role"] == "system" and not self._shows_system:
            messages = _without_system(messages)
        marked = [_marked(message, self._control) for message in messages]
        for copy, message in zip(marked, messages, strict=True):
            if message["role"] != "tool" and "content" in message:
                copy["content"] = _marked(message["content"], self._unwritten_control)
        return self._render(marked, _marked(tools or None, self._control), is_open, options)

    def _render(self, messages: Messages, tools: Tools, is_open: bool, options: dict[str, Any]) -> str:
        arguments = {"strftime_now": _TODAY.strftime} | options | self._template_kwargs
        try:
            return self.pretrained.apply_chat_template(
                messages, tools=tools, add_generation_prompt=is_open, tokenize=False, **arguments
            )
        except Exception as error:  # A template is a program, and may raise anything.
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            roles = ", ".join(str(message["role"]) for message in messages[:8])
            raise InputError(
                f"{self._template_name} failed{line}, on messages with the roles {roles}. "
                f"{type(error).__name__}: {first_line(error)}"
            ) from None

    @cached_property
    def _shows_system(self) -> bool:
        """Return whether the template writes a system message. Some refuse one, and some leave it out."""
        chat = [{"role": "system", "content": _MARK}, {"role": "user", "content": "?"}]
        with suppress(InputError):
            return _MARK in self._render(chat, None, True, {})
        return False


def _listed_end_tokens(folder: Path) -> list[Any]:
    """Return the `eos_token_id` of generation_config.json or, without it, those of a multimodal config."""
    from transformers import GenerationConfig

    if (folder / "generation_config.json").is_file():
        return [GenerationConfig.from_pretrained(folder).eos_token_id]
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        config = json.loads((folder / "config.json").read_bytes())
        return [config["text_config"].get("eos_token_id"), config.get("eos_token_id")]
    return []


def _is_marker(token: str, template: str) -> bool:
    """Return whether an added token is markup, as Qwen3's `<tool_response>` is though it is not special."""
    is_tag = re.fullmatch(r"<.+>|\[.+\]", token) is not None
    return is_tag and (token in template or token in _WRITTEN_TAGS or token[1] in "|\uff5c")


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)) or "(?!)")


def _marked(value: Any, control: re.Pattern[str]) -> Any:
    """Return a copy of a JSON value, with the control tokens in its strings and keys marked as text."""
    if isinstance(value, str):
        return control.sub(lambda found: _MARK.join(["", found[0][0], found[0][1:], ""]), value)
    if isinstance(value, Mapping):
        return {_marked(key, control): _marked(item, control) for key, item in value.items()}
    return [_marked(item, control) for item in value] if isinstance(value, list | tuple) else value


def _without_system(messages: Messages) -> Messages:
    """Return a chat with its opening system message moved to the start of the user's first."""
    system, *rest = messages
    if rest and rest[0]["role"] == "user":
        return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
    return [{**system, "role": "user"}, *rest]
