extends: [_base, _single-hop, _14b]
model:
  name: Qwen/Qwen2.5-14B
