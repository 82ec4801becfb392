"""From a resolved kernel to launch plans for its real code objects.

A plan is one pass: its allocations with their contents, and for each launch a code object, a grid, and a function from
the allocations' addresses to the argument bytes. It knows nothing of the device, so the emulator and a GPU run the same
plan. The allocations are the model's, so a kernel that is not modelled has no plan.

This folder has what all families share. Each family's own plans/ finds its objects and packs their arguments.
"""
