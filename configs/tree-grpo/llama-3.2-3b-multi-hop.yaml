extends: [_base, _multi-hop]
model:
  name: meta-llama/Llama-3.2-3B  # gated: needs a Hugging Face token
