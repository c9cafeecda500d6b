"""What users call: the compile backend, `Graph` and `Plan`, and `explain`."""
