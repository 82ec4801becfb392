"""What is to be computed: shapes, options, tensors and their placement. Knows no kernel."""
