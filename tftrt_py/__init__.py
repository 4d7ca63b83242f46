"""TensorRT acceleration for today's TensorFlow."""

__version__ = "0.1.0"
