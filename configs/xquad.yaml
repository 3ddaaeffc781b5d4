# Tree-GRPO on real one-hop questions, sized for two CPU cores. First:
#   raypipe data prepare xquad.en.json --out data/xquad
extends: two-hops
run:
  steps: 60
data:
  world: null
  train: data/xquad/train.jsonl
  validation: data/xquad/validation.jsonl
  test: data/xquad/test.jsonl
  corpus: data/xquad/corpus.jsonl
env:
  max_turns: 1
  max_action_tokens: 48
  max_observation_tokens: 160
generator:
  temperature: 1
expansion:
  branches: 3
retriever:
  top_k: 2
learner:
  lr: 2e-5
  micro_batch_tokens: 512
warm_start:
  demonstrations: 32
eval:
  every: 60
  splits: [validation, test]
