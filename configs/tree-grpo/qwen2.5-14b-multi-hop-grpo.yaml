extends: [qwen2.5-14b-multi-hop, _grpo]
