extends: [qwen2.5-1.5b-multi-hop, _grpo]
