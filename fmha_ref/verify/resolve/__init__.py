"""Finding the build that gives a dump: a family lists its builds, a sample filters them, the whole dump confirms."""
