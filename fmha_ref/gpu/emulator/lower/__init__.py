"""From instructions to steps, with a file for each kind of instruction. Nothing here is compiled.

A function under `@lowers(pattern)` handles the instructions whose gfx9 name matches. It gets a `StepBuilder` and the
pattern's groups, emits steps, and pops each modifier that it honours. If one is left, the instruction is refused.
`instruction.py` imports every such file, and so fills the table of patterns.
"""
