# The control of lora: four chains cost about as many searches as the two trees.
extends: lora
expansion:
  kind: chains
  chains: 4
advantage: group
