# Forks by outcome, on real one-hop questions. It needs the files of `xquad`.
extends: xquad
run:
  steps: 16
env:
  max_action_tokens: 32
  max_observation_tokens: 96
expansion:
  kind: outcome
advantage: group
reward:
  metric: em
retriever:
  top_k: 1
learner:
  schedule: constant
  micro_batch_tokens: 1280
warm_start:
  demonstrations: 8
  epochs: 1
eval:
  every: 16
