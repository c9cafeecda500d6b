"""Operators that are tables of taps."""
