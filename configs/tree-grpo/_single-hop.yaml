# FlashRAG's JSON Lines, each file named for its dataset and split.
data:
  train: /mnt/shared/data/nq-train.jsonl
  test:
    - /mnt/shared/data/nq-test.jsonl
    - /mnt/shared/data/triviaqa-test.jsonl
    - /mnt/shared/data/popqa-test.jsonl
