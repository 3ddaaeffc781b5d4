# Tree-GRPO's published settings (arXiv 2509.21240), sized for cluster.yaml by estimate: none has been trained.
# docs/methods.md lists the departures. Give each run a run.dir under /mnt/shared.
run:
  steps: 180
  checkpoint_every: 60
  timeout_s: 14400  # An evaluation answers over 20,000 questions.
model:
  device: cuda
  precision: bf16
data:
  corpus: pulled:wiki-18-corpus
  validation_share: 0  # The authors train on every question.
  epochs: 2
env:
  max_turns: 3
  max_action_tokens: 500
  max_observation_tokens: 500
  max_context_tokens: 4096
expansion:
  kind: random
  trees: 2
  branches: 2
  rounds: 1
  keep: 3
reward:
  metric: em
advantage: tree+group
generator:
  # The authors' top-p of 0.95 is refused by design: it would bias every importance weight.
  temperature: 1
  workers: 4
  max_workers: 16
  batch_tokens: 8192
  max_groups: 128
retriever:
  kind: dense
  encoder: intfloat/e5-base-v2
  index: pulled:wiki-18-index
  top_k: 3
  gpus: 4
tools:
  workers: 4
judges:
  workers: 2
flow:
  groups_per_step: 512
  max_staleness: 1  # The authors' loop is synchronous, which is 0.
learner:
  lr: 1e-6
  schedule: constant
  warmup_steps: 51  # 0.285 of the run
  weight_decay: 0.01
  grad_clip: 1
  updates_per_step: 8
  workers: 8
  zero: 2
  recompute: true
  micro_batch_tokens: 8192
loss:
  clip_low: 0.2
  clip_high: 0.2
  dual_clip: 3
  kl: 0.001
  entropy: 0.001
  average: token
eval:
  every: 60
  splits: [test]
cluster:
  placement_s: 3600  # A new node boots and installs the project first.
