"""Environments: what the agent is asked, and what it sees after each action."""
