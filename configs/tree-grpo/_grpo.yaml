# The published control: four chains cost about as many searches as the two trees.
expansion:
  kind: chains
  chains: 4
advantage: group
learner:
  warmup_steps: 90  # half of the run
