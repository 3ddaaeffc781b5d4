extends: _base
model:
  name: Qwen/Qwen2.5-14B-Instruct
generator:
  tensor_parallel: 2
  workers: 2
learner:
  zero: 3
cluster:
  divide: []  # It is sized for more than one machine.
