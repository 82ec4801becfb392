"""What the user reads: text, JSON and an HTML page."""
