# Tree-GRPO on the sample world, whose questions need one search or two. It is sized for two CPU cores.
run:
  steps: 16
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  world: {}
env:
  think: false  # A model this small does better without it.
  max_turns: 2
  max_action_tokens: 24
  max_observation_tokens: 96
  max_context_tokens: 512
expansion:
  kind: random
reward:
  metric: f1
generator:
  temperature: 1.3  # The warm start leaves the model too sure of itself to explore at 1.
  cache_tokens: 12288
  batch_tokens: 512
retriever:
  kind: bm25
  top_k: 1
flow:
  groups_per_step: 8
  max_staleness: 1
learner:
  lr: 3e-5
  schedule: linear
  micro_batch_tokens: 1280
warm_start:
  demonstrations: 64  # With 32, RL can lose the second search.
eval:
  every: 16
  splits: [test]
