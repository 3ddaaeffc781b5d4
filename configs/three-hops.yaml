# The sample world made harder. 3 in 11 questions need three searches and 5 need two, and each search also
# finds a passage that answers nothing.
extends: two-hops
run:
  steps: 10
data:
  world:
    hops: 3
    distractors: 1
env:
  max_turns: 3
  max_observation_tokens: 112
  max_context_tokens: 640
generator:
  cache_tokens: 24576
retriever:
  top_k: 2
eval:
  every: 10
  limit: 100
