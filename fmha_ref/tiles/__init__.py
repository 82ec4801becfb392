"""The tile pipelines of fused attention, and the parts that a family builds its kernels from.

Read `forward.py` and `backward.py` first: they are the algorithm. A family fills in their records with the parts of
`score.py`, `softmax.py`, `sums.py` and `dq.py`, and with a schedule made from `work.py`. `launches.py` turns a record
into launches, `runner.py` runs those, and `audit.py` walks their addresses.

A tile of scores is held transposed, as [batch, keys, rows]. Query rows are then the CPU's vector lanes, and a sum over
keys in any order is a list of whole-vector adds. `batch` counts the workgroups that go through each step together.
"""
