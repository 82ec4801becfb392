"""Checking a dump against the model of its kernel. Start reading at `steps.py`, which runs four steps in order.

1. Resolve (`resolve/`): find the build of the kernel that gives the dump, as far as the user left that open.
2. Compare (`compare.py`): set each output beside that build's. `legal/` allows for the order of atomic adds, and
   `near/` recognises differences that come from the last bits of float32 arithmetic.
3. Judge (`verdict.py`): combine the comparison with the kernel's own `faults.py` into a verdict and an exit status.
4. Explain (`diagnose/`, `report/`): say where and why a dump differs. This cannot change the verdict.

Resolving confirms each candidate with a comparison, so `resolve/` imports `compare.py`. The steps share `blocks.py`,
`replay.py` and `products.py`, which compute a small part of an output again without running the whole kernel.
"""
