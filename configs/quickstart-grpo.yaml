# The quickstart's control: as many paths a problem, each sampled from the start.
extends: quickstart
expansion:
  kind: chains
  chains: 6
advantage: group
