"""Case files, and dumps as people make them. Knows formats, and no kernel."""
