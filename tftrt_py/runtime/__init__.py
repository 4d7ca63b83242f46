"""Stores, builds and runs engines. Nothing here imports TensorFlow."""
