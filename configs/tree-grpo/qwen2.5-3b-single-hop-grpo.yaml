extends: [qwen2.5-3b-single-hop, _grpo]
