"""Reads and writes models, and provides the TensorFlow ops that converted models use."""
