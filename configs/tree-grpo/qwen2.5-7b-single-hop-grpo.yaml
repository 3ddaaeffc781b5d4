extends: [qwen2.5-7b-single-hop, _grpo]
