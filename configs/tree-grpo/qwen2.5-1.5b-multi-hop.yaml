extends: [_base, _multi-hop]
model:
  name: Qwen/Qwen2.5-1.5B
