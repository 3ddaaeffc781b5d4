# An existing agent, written with the OpenAI Agents SDK, sized for two CPU cores. It needs `pip install openai-agents`.
run:
  steps: 10
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: shipped:templates/chatml-tools.jinja  # The model's own has no tools.
data:
  train: shipped:sdk-agent/train.jsonl
  validation: shipped:sdk-agent/validation.jsonl
  test: shipped:sdk-agent/test.jsonl
env:
  kind: agent
  file: shipped:sdk-agent/agent.py
  replay: true  # Its one tool only reads, so it is safe to run again.
  concurrency: 16
  max_action_tokens: 40
  max_context_tokens: 512
expansion:
  kind: random
generator:
  cache_tokens: 12288
  batch_tokens: 512
flow:
  groups_per_step: 8
learner:
  lr: 3e-5
  schedule: linear
  micro_batch_tokens: 640
warm_start:
  file: shipped:sdk-agent/transcripts.jsonl  # Only one in four searches, so the model starts by guessing.
  epochs: 1
  balanced: true  # Otherwise the model may search too rarely for RL to find that it pays.
eval:
  every: 10
  splits: [test]
