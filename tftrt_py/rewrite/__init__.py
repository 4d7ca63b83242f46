"""Chooses segments and replaces each by an engine node and its fallback."""
