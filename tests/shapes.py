"""The published shapes of the papers' models, as folders that have no weights."""

import json

_KEYS = (
    "model_type hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "vocab_size tie_word_embeddings"
)
SHAPES = {
    "qwen2.5-1.5b": ("qwen2", 1536, 8960, 28, 12, 2, 151936, True),
    "qwen2.5-3b": ("qwen2", 2048, 11008, 36, 16, 2, 151936, True),
    "qwen2.5-7b": ("qwen2", 3584, 18944, 28, 28, 4, 152064, False),
    "llama-3.2-3b": ("llama", 3072, 8192, 28, 24, 8, 128256, True),
}


def save_shape(name, folder):
    config = dict(zip(_KEYS.split(), SHAPES[name], strict=True)) | {"max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").touch()
    return folder
