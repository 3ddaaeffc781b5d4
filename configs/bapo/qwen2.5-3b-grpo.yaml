extends: [qwen2.5-3b, _grpo]
