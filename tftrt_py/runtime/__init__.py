"""Stores, builds and runs engines. Nothing here imports TensorFlow."""

import os

# ONNX Runtime's wheels upload usage data unless this is set before it starts.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
