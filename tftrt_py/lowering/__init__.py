"""TensorFlow nodes to ONNX, by one rule for each op."""
