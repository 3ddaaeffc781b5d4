"""Tiny random models, and their plain forward pass. Only torch and transformers are needed."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 512
EOS, SECOND_EOS = 0, 1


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


def plain_logprobs(model, tokens, temperature=1.0):
    """Row i is the distribution of token i + 1, by an ordinary forward pass."""
    return torch.log_softmax(model(torch.tensor([tokens])).logits[0].float() / temperature, dim=-1)


@torch.no_grad()
def plain_scores(model, prompt, ids, temperature=1.0):
    rows = plain_logprobs(model, prompt + ids, temperature)[len(prompt) - 1 : -1]
    return rows[range(len(ids)), ids].tolist()
