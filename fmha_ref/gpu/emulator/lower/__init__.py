"""From instructions to steps, one family a file. Nothing here is compiled."""
