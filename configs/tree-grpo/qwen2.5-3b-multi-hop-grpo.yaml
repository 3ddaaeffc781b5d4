extends: [qwen2.5-3b-multi-hop, _grpo]
