"""Attention, and products of two batches of matrices."""
