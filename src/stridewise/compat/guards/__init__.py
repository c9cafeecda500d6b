"""What a call needs to know to do without Dynamo: the objects that its guards look at, and its frames."""
