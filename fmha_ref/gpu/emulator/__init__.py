"""Runs real AMDGPU code objects on a CPU, instruction by instruction.

`machine.launch` runs one kernel on an address space, and `device.run_plan` runs a plan and reports on its accesses. To
find the order of operations of a kernel without source, pass `EmulatorSettings(watch="v_log_f32")` or the like, and
read the operands of the matching instructions with `observations.values_of`.

LLVM turns the code into text (`disassembler`), and `lower/` turns each instruction, once, into *steps*: small compiled
functions in `steps/` that `core.run` calls by address. A modifier, such as abs or DPP, is a step of its own.

- To add an ALU operation, add a row to `steps/integers.py`, `floats.py` or `scalar.py`, under its gfx9 name.
- To add an instruction that existing steps can make up, add a function in `lower/`.
- To add an instruction set, add a record to `instruction_sets.py`.
"""
