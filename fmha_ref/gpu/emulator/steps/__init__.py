"""The compiled steps of which every instruction is made. Each compiles alone, on first use.

A step's docstring names the fields of its `state.StepArgs` by their letters: "row a" is the vector register whose
number is in field a, "pair b" is two scalar registers, and x, y and z are constants.
"""
