"""The parts of any matrix product."""
