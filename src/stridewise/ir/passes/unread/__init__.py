"""Passes that spare the work on tokens which no output needs."""
