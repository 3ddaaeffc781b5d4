# TGPR on generated one-line functions with a bug each. Sized for a CPU.
run:
  steps: 16
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  functions: {}
env:
  kind: code
  max_action_tokens: 40
  max_observation_tokens: 96
  max_context_tokens: 320
sandbox:
  cpu_s: 1
expansion:
  kind: thompson
  children: 4
  budget: 3
reward:
  kind: tests
advantage: tree
generator:
  cache_tokens: 16384
  batch_tokens: 512
flow:
  groups_per_step: 8
learner:
  lr: 3e-5
  schedule: linear
  micro_batch_tokens: 384
warm_start:
  demonstrations: 8
  epochs: 1
eval:
  every: 16
  splits: [test]
  samples: 2
  repairs: 1
