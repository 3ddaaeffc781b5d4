extends: [qwen2.5-7b-multi-hop, _grpo]
