# BAPO's published settings (arXiv 2601.11037), sized for cluster.yaml by estimate: none has been trained.
# docs/methods.md lists the departures. Give each run a run.dir under /mnt/shared.
run:
  steps: 156
  checkpoint_every: 26
  timeout_s: 14400  # The first run reads the whole corpus.
model:
  device: cuda
  precision: bf16
data:
  train: /mnt/shared/data/bapo/train_qa.parquet
  validation: /mnt/shared/data/bapo/test_qa.parquet
  test:
    - /mnt/shared/data/bapo/hotpotqa_test.jsonl
    - /mnt/shared/data/bapo/musique_test.jsonl
    - /mnt/shared/data/bapo/2wiki_test.jsonl
    - /mnt/shared/data/bapo/bamboogle_test.jsonl
  corpus: pulled:wiki-18-corpus
  epochs: 2
env:
  dialect: bapo
  abstain: true
  max_turns: 3
  # The authors limit only the prompt, to 1536, and the whole response, to 8192.
  max_context_tokens: 9728
  max_action_tokens: 1024
  max_observation_tokens: 1536
expansion:
  kind: chains
  chains: 8
reward:
  kind: correctness
  metric: f1
boundary:
  bonus: 0.5
  idk_share: 0.05
  patience: 5
  redraws: 2
advantage: group
generator:
  temperature: 1
  workers: 4
  max_workers: 8
  batch_tokens: 8192
retriever:
  kind: dense
  encoder: intfloat/e5-base-v2
  index: pulled:wiki-18-index
  top_k: 5
  gpus: 4
tools:
  workers: 2
flow:
  groups_per_step: 64
  max_staleness: 1  # The authors' loop is synchronous, which is 0.
learner:
  lr: 1e-6
  grad_clip: 1
  updates_per_step: 4
  workers: 8
  zero: 2
  recompute: true
  micro_batch_tokens: 9728
loss:
  clip_low: 0.1
  clip_high: 0.1
  kl: 0.001
  entropy: 0.001
eval:
  every: 78
  validation_every: 1
cluster:
  placement_s: 3600  # A new node boots and installs the project first.
