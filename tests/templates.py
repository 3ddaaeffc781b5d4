"""Tiny models with the real chat templates in the installed trl package, and their families' added tokens."""

from importlib.metadata import distribution
from typing import NamedTuple

from tokenizers import AddedToken, decoders, models, pre_tokenizers
from tokenizers import Tokenizer as Backend
from transformers import PreTrainedTokenizerFast

from raypipe.models.tokenizer import Tokenizer
from tests.tiny import tiny_model


class Family(NamedTuple):
    """Each field is a list of tokens, with spaces between them."""

    ends: str  # those that end a turn; the first is the tokenizer's own eos_token
    special: str = ""
    added: str = ""  # tokens of their own that are not marked as special
    bos: str | None = None


def _deepseek(names):
    return " ".join(f"<\uff5c{name.replace('-', chr(0x2581))}\uff5c>" for name in names.split())


_QWEN2_5 = Family("<|im_end|> <|endoftext|>", "<|im_start|>", "<tool_call> </tool_call> <|fim_prefix|>")
_QWEN3 = _QWEN2_5._replace(added=f"{_QWEN2_5.added} <tool_response> </tool_response> <think> </think>")
FAMILIES = {
    "smollm2": Family("<|im_end|>", "<|endoftext|>", bos="<|im_start|>"),
    "qwen2_5": _QWEN2_5,
    "qwen3": _QWEN3,
    "qwen3_5": _QWEN3,
    "qwen3_5_nothink": _QWEN3,
    "llama3_2": Family(
        "<|eot_id|> <|eom_id|> <|end_of_text|>",
        "<|start_header_id|> <|end_header_id|> <|python_tag|>",
        bos="<|begin_of_text|>",
    ),
    "deepseek_r1_distill": Family(
        _deepseek("end-of-sentence"),
        added=f"{_deepseek('User Assistant')} <think> </think> <tool_call> </tool_call>",
        bos=_deepseek("begin-of-sentence"),
    ),
    "gemma": Family("<eos> <end_of_turn>", "<start_of_turn>", "<table>", bos="<bos>"),
    "gemma4": Family(
        "<eos> <turn|> <|tool_response>",
        '<|turn> <|tool> <tool|> <|tool_call> <tool_call|> <tool_response|> <|"|> <|think|> <|channel> '
        "<channel|>",
        "<table>",
        bos="<bos>",
    ),
    "gptoss": Family(
        "<|return|> <|call|> <|endoftext|>",
        "<|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        bos="<|startoftext|>",
    ),
}


def template_file(name):
    """The path of a real template. It is found without importing trl, which is slow."""
    file = "qwen3_5_think" if name == "qwen3_5" else name
    return distribution("trl").locate_file(f"trl/chat_templates/{file}.jinja")


def tokenizer_with(template_name, folder):
    """Save a tiny model in `folder`, and return its Tokenizer, which has a token for each byte."""
    family, alphabet = FAMILIES[template_name], sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Backend(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(f"{family.ends} {family.special} {family.bos or ''}".split())
    backend.add_tokens([AddedToken(token, normalized=False) for token in family.added.split()])
    ends = family.ends.split()
    wrapped = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=ends[0], bos_token=family.bos)
    wrapped.chat_template = template_file(template_name).read_text("utf-8")
    wrapped.save_pretrained(folder)
    end_ids = wrapped.convert_tokens_to_ids(ends)
    sizes = {"vocab_size": len(wrapped), "max_position_embeddings": 8192}
    tiny_model(eos_token_id=end_ids, pad_token_id=end_ids[0], **sizes).save_pretrained(folder)
    return Tokenizer(str(folder))


def save_model_with_phrases(folder, phrases):
    """Save a tiny model with SmolLM2's template. Each phrase is a token, so transcripts are short."""
    pretrained = tokenizer_with("smollm2", folder).pretrained
    pretrained.add_tokens(phrases)
    pretrained.save_pretrained(folder)
    sizes = {"vocab_size": len(pretrained), "max_position_embeddings": 4096}
    tiny_model(eos_token_id=pretrained.eos_token_id, **sizes).save_pretrained(folder)
    return folder
