# BAPO on the sample world, where a quarter of the people are missing from the corpus. Sized for a CPU.
extends: two-hops
run:
  steps: 32
data:
  world:
    withheld: 0.25
env:
  dialect: bapo
  abstain: true
  max_action_tokens: 28
expansion:
  kind: chains
  chains: 8
advantage: group
reward:
  kind: correctness
boundary:
  patience: 3  # So that the plateau comes by mid-run.
generator:
  temperature: 1.2
learner:
  lr: 2e-5
warm_start:
  demonstrations: 32
  abstentions: 3
eval:
  every: 32
  splits: [validation, test]
  validation_every: 1
  validation_limit: 32
