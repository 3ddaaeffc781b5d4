"""Held-out predictions and their metrics."""
