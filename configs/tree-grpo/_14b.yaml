generator:
  tensor_parallel: 2  # 30 GB of weights would leave one GPU of 48 GB little room for its cache.
  workers: 2
  max_workers: 8
learner:
  zero: 3
  micro_batch_tokens: 4096
cluster:
  divide: []  # It is sized for more than one machine.
