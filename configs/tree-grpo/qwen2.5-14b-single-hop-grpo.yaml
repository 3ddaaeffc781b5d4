extends: [qwen2.5-14b-single-hop, _grpo]
