"""Sorting, choosing by masks, boxes, and assigning at indices."""
