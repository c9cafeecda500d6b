"""What only a training step needs: what it saves, where its backward pass is cut, and dropout."""
