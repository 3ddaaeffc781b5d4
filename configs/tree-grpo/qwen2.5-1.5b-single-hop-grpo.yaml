extends: [qwen2.5-1.5b-single-hop, _grpo]
