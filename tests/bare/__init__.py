"""Tests that need only torch, transformers and pytest: pytest --noconftest tests/bare"""
