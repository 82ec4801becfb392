"""The family `generic`: any online-softmax kernel, described by its choices."""
