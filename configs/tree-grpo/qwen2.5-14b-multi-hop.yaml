extends: [_base, _multi-hop, _14b]
model:
  name: Qwen/Qwen2.5-14B
