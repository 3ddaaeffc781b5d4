# TGPR's published setting (arXiv 2510.06878), sized for cluster.yaml by estimate: it has never been trained.
# We lacked the paper's full text, so some values follow its author's later code.
# Give each run a run.dir under /mnt/shared.
run:
  steps: 210  # five epochs of 5,374 problems
  checkpoint_every: 42
  timeout_s: 14400
model:
  name: Qwen/Qwen2.5-7B-Instruct
  device: cuda
  precision: bf16
data:
  train: [pulled:mbpp-train, pulled:apps-train]
  validation: pulled:mbpp-validation
  test: [pulled:mbpp-test, pulled:apps-test, pulled:humaneval-test]
  epochs: 5
env:
  kind: code
  max_action_tokens: 1024
  max_context_tokens: 4096
sandbox:
  cpu_s: 10
  concurrency: 8
expansion:
  kind: thompson
  children: 8
  budget: 20
  depth: 5
  confidence: 2
reward:
  kind: tests
  codebleu: 0.5
advantage: tree
generator:
  temperature: 1
  workers: 4
  max_workers: 16
  batch_tokens: 8192
  max_groups: 128  # Up to five batches are in flight.
tools:
  workers: 4
flow:
  groups_per_step: 128
  # The paper's loop is synchronous. At 1, a hard problem is stale once it is searched, and is sampled again.
  max_staleness: 4
  max_queue_bytes: 4000000000  # Four batches may wait, and a group has up to 160 programs.
  lease_s: 7200  # Twenty expansions run one after another.
learner:
  lr: 5e-6
  schedule: cosine
  warmup_steps: 10
  workers: 8
  zero: 2
  recompute: true
  micro_batch_tokens: 8192
eval:
  every: 210
  validation_every: 21
  limit: 200  # of 5,700 test problems, which take hours to grade; `raypipe eval` takes them all
  samples: 20
  temperature: 0.6
cluster:
  divide: [generator.workers, generator.max_workers, learner.workers]
  placement_s: 3600  # A new node boots and installs the project first.
