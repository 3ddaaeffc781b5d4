# Tree-GRPO on real multi-hop questions, sized for two CPU cores. First:
#   raypipe data prepare hotpot_train.json --test hotpot_dev.json --out data/hotpotqa
extends: xquad
run:
  steps: 12
data:
  train: data/hotpotqa/train.jsonl
  validation: data/hotpotqa/validation.jsonl
  test: data/hotpotqa/test.jsonl
  corpus: data/hotpotqa/corpus.jsonl
env:
  max_turns: 2
  max_context_tokens: 768
expansion:
  branches: 2
eval:
  splits: [test]
  limit: 100
