# Tree-GRPO teaches a small model to search before it answers. It is sized for two CPU cores.
extends: two-hops
run:
  steps: 8
data:
  world:
    people: 500
    hops: 1
    search_share: 0.25  # The warm start shows both forms of action, and leaves the model guessing.
generator:
  temperature: 1.1
learner:
  micro_batch_tokens: 384
warm_start:
  epochs: 1
  balanced: true  # Otherwise the last few batches decide how often the model searches.
