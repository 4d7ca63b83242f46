"""Graph rewrites that keep the answers and expose more to the segmenter."""
