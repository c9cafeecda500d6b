"""The commands' work on files: saved models, and the .pt2 and .onnx files that are exported on the way."""
