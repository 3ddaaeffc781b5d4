# FlashRAG's JSON Lines, each file named for its dataset and split. Where there is no test split, dev serves.
data:
  train: /mnt/shared/data/hotpotqa-train.jsonl
  test:
    - /mnt/shared/data/hotpotqa-dev.jsonl
    - /mnt/shared/data/2wikimultihopqa-dev.jsonl
    - /mnt/shared/data/musique-dev.jsonl
    - /mnt/shared/data/bamboogle-test.jsonl
