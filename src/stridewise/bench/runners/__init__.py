"""What the workers do: eager's writes the `state` and makes the `conversions`, and each runs one of the runners."""
