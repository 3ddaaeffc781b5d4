extends: [_base, _multi-hop]
model:
  name: Qwen/Qwen2.5-3B
