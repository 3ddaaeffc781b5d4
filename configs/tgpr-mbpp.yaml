# TGPR on MBPP's official splits, with a small model. Put mbpp.jsonl in data/ first.
extends: tgpr-functions
run:
  steps: 8
data:
  functions: null
  train: data/mbpp.jsonl
  validation: data/mbpp.jsonl
  test: data/mbpp.jsonl
env:
  max_action_tokens: 128
  max_context_tokens: 1024
expansion:
  budget: 2
learner:
  lr: 1e-5
warm_start: null
eval:
  limit: 200
  samples: 1
  repairs: 0
