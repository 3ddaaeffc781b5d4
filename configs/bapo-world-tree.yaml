# Tree-BAPO: as many paths a problem, in two trees.
extends: bapo-world
expansion:
  kind: random
  trees: 2
  branches: 3
advantage: tree+group
