extends: [qwen2.5-14b, _grpo]
