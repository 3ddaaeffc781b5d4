extends: [_base, _single-hop]
model:
  name: meta-llama/Llama-3.2-3B  # gated: needs a Hugging Face token
