extends: [_base, _single-hop]
model:
  name: Qwen/Qwen2.5-7B
