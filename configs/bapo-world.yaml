# BAPO on the sample world, where a quarter of the people are missing from the corpus. Sized for a CPU.
extends: quickstart
run:
  steps: 40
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
boundary: {}
generator:
  temperature: 1.2
learner:
  lr: 2e-5
warm_start:
  abstentions: 3
eval:
  every: 40
  splits: [validation, test]
  validation_every: 1
  validation_limit: 32
