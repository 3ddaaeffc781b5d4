"""Engines: token ids in; ids and log-probabilities out."""
