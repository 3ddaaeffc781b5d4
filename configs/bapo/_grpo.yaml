# The published control, whose prompt does not offer "I don't know".
boundary: null
env:
  abstain: false
