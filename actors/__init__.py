"""Thin Ray shells around the library, one role a file."""
