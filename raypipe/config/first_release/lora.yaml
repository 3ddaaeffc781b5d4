# Tree-GRPO with a LoRA adapter, sized for one GPU of 24 GB by estimate: it has not been trained. First:
#   raypipe data prepare hotpot_train.json --test hotpot_dev.json --out data/hotpotqa
run:
  steps: 200
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
  device: cuda
  lora:
    rank: 16
    alpha: 32
data:
  train: data/hotpotqa/train.jsonl
  validation: data/hotpotqa/validation.jsonl
  test: data/hotpotqa/test.jsonl
  corpus: data/hotpotqa/corpus.jsonl
env:
  max_action_tokens: 256
  max_observation_tokens: 384
  max_context_tokens: 3072
expansion:
  kind: random
reward:
  metric: f1
generator:
  cache_tokens: 196608  # 5.6 GB. The learner shares the GPU.
  batch_tokens: 4096
retriever:
  kind: bm25
  top_k: 5  # A passage is one sentence.
flow:
  groups_per_step: 32
learner:
  lr: 2e-5
  warmup_steps: 10
  recompute: true
eval:
  every: 50
  limit: 500
cluster:
  gpus: 1
