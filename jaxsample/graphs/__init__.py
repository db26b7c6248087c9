"""Graph parsing, coloring and tiling, done once on the host."""
