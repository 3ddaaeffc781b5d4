# The second workload of `end_to_end`. Its path starts from the checkout.
run: {steps: 16}
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct}
env:
  kind: stateful
  file: benchmarks/comparisons.py
  instructions: Answer with one number.
  max_action_tokens: 4
  max_context_tokens: 512
expansion: {kind: random}
generator: {cache_tokens: 12288, batch_tokens: 512}
flow: {groups_per_step: 1}
learner: {lr: 3e-6, schedule: linear, micro_batch_tokens: 1280}
