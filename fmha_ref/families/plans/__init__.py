"""From a resolved kernel to launch plans for its real code objects."""
