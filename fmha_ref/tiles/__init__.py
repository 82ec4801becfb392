"""The forward and backward tile pipelines, and the records that they read.

A score tile is held as [keys, rows]. Query rows are then the vector lanes, and a sum over keys in any order is a list
of whole-vector adds.
"""
