# The web-agent setting. Put Bright Data's key in RAYPIPE_SEARCH_KEY, or choose another retriever.provider.
# The authors have not released their web questions, so these are the multi-hop ones: set data.train and data.test.
extends: qwen2.5-14b-multi-hop
run:
  steps: 34
  checkpoint_every: 17
data:
  corpus: null
env:
  max_turns: 5
  max_action_tokens: 2000
  max_observation_tokens: 1000
  max_context_tokens: 8000
reward:
  metric: f1
retriever:
  kind: web
  provider: brightdata
  top_k: 10
flow:
  groups_per_step: 128
  lease_s: 3600  # Searches wait for the rate limit.
learner:
  warmup_steps: 0
  updates_per_step: 2
  micro_batch_tokens: 8000
eval:
  every: 17
  limit: 500  # Every search is paid for.
