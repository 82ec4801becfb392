"""Finding the build of a kernel that gives a dump, as far as the user has left the build open.

Each family lists its builds (`candidates.py`). They are tried on a few blocks of the dump (`sample.py`, `search.py`,
`fusing.py`), and the best one is confirmed on the whole dump (`confirm.py`). A described kernel has no such list, and
is found one group of options at a time (`descent.py`, `miss.py`, `undecided.py`).
"""
