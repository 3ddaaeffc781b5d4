extends: [qwen2.5-7b, _grpo]
