# FlashRAG's files, which `raypipe data pull` fetches.
data:
  train: pulled:nq-train
  test:
    - pulled:nq-test
    - pulled:triviaqa-test
    - pulled:popqa-test
