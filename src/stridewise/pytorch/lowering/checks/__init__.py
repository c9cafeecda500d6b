"""What lowering finds out about a call, beyond what it computes."""
