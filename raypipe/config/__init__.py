"""Typed, validated recipes."""
