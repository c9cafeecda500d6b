"""From an operator's settings to nodes: the checks and the arithmetic that all front ends share, without torch."""
