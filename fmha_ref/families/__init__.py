"""Which kernel runs: specs, tile tables, and one dispatcher for each family."""
