# FlashRAG's files, which `raypipe data pull` fetches. Where there is no test split, dev serves.
data:
  train: pulled:hotpotqa-train
  test:
    - pulled:hotpotqa-dev
    - pulled:2wikimultihopqa-dev
    - pulled:musique-dev
    - pulled:bamboogle-test
