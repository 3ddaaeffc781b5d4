"""Tiny random models, and a tokenizer for them."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from raypipe.config.recipe import WorldConfig
from raypipe.data.world import generate_world
from raypipe.envs.search_dialect import instructions

VOCABULARY = 512
EOS, SECOND_EOS = 0, 1
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|eos|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_model(architecture="llama", seed=0, **settings):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    ids = {
        "vocab_size": VOCABULARY,
        "eos_token_id": [EOS, SECOND_EOS],
        "pad_token_id": EOS,
        "bos_token_id": None,
    }
    # Large weights, so that a token's probability really depends on what it attends to.
    defaults = sizes | heads | ids | {"initializer_range": 0.2, "tie_word_embeddings": True}
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **defaults | settings)).eval()


def save_tiny_model(folder, **settings):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    texts = [passage.text for passage in generate_world(WorldConfig(people=40, towns=8)).corpus]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 1,
        special_tokens=["<|eos|>", "<|end|>", "<|start|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts + [instructions(think=True)] * 20, trainer)
    tokenizer.add_tokens([">\n"])  # A token that runs past the end of a tag.
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|eos|>", pad_token="<|eos|>")
    wrapped.chat_template = TEMPLATE
    wrapped.save_pretrained(folder)
    tiny_model(**settings).save_pretrained(folder)
    return str(folder)


def plain_logprobs(model, tokens, temperature=1.0):
    """Row i is the distribution of token i + 1, by an ordinary forward pass."""
    return torch.log_softmax(model(torch.tensor([tokens])).logits[0].float() / temperature, dim=-1)


@torch.no_grad()
def plain_scores(model, prompt, ids, temperature=1.0):
    rows = plain_logprobs(model, prompt + ids, temperature)[len(prompt) - 1 : -1]
    return rows[range(len(ids)), ids].tolist()
