"""A mutable TensorFlow graph, and its GraphDef and FunctionDef forms."""
