"""The task family `agent`: a program that the user already has, which calls an OpenAI-compatible endpoint."""
