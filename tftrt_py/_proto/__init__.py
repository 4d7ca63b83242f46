"""Code generated from protos/. BUILD.md says how to regenerate it."""
