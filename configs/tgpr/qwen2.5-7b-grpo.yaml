# The published control: eight programs a problem, and no refinement.
extends: qwen2.5-7b
expansion:
  kind: chains
  chains: 8
advantage: group
