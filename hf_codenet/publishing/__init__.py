"""The model card, ONNX export and the Hub."""
