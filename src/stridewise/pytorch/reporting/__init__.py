"""What ran, for `explain`."""
