"""Case files, and dumps as people make them (docs/reference/formats.md). This package knows formats, and no kernel.

`load.py` is the way in, and a dump is read in two steps:

1. `any_file.py` picks the reader of each file's format. All give `entries.py`'s values, under the user's own names.
2. `dump.py` makes a case of the entries. The `dump_*.py` files find their names, types, layouts and options, and
   account for those that are left over.
"""
