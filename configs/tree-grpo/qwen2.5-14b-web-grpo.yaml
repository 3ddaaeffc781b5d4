extends: [qwen2.5-14b-web, _grpo]
learner:
  warmup_steps: 0
