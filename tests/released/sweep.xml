<?xml version="1.0" encoding="utf-8"?>
<testsuites><testsuite name="sweep" tests="3" failures="1" errors="0" skipped="1" time="0.650"><testcase classname="ck_tile:gfx942,version=2025,atomics=raw" name="ck_tile-gfx942-bf16-q64-k40-d64-17e861fa505a" time="0.623" /><testcase classname="ck_tile:gfx942,version=2025,atomics=raw" name="ck_tile-gfx942-bf16-q50-k40-d64-a43b1b316b66" time="0.027"><failure message="out_of_bounds_write: dq_acc, in dq_dk_dv: 896 writes outside the allocation">{"kernel": "ck_tile:gfx942,version=2025,atomics=raw", "dtype": "bf16", "heads": 1, "seqlen_q": 50, "seqlen_k": 40, "hdim": 64, "mask": "none", "seed": 0, "values": "normal"}
out_of_bounds_write: dq_acc, in dq_dk_dv: 896 writes outside the allocation
  first: workgroup 0 of head 0, batch 0, tile at row 32, row 50, column 0
  bytes: [12800, 16384) from the base of dq_acc
  lands in: no allocation, 0 bytes past the end of dq_acc
  value: 0x00000000 (0.0)
  fix: There are 50 rows, so the last 32-row tile has 14 rows of padding, and nothing bounds this access. Pad dq_acc to 64 rows, or use atomics=buffer.</failure></testcase><testcase classname="ck_tile:gfx942,version=2025,atomics=raw" name="ck_tile-gfx942-bf16-q128-k40-d512-9bd1f31785fa" time="0.000"><skipped message="ck_tile:gfx942 has no forward kernel for this problem: head dims 512/512 are above the largest, 256">{"kernel": "ck_tile:gfx942,version=2025,atomics=raw", "dtype": "bf16", "heads": 1, "seqlen_q": 128, "seqlen_k": 40, "hdim": 512, "mask": "none", "seed": 0, "values": "normal"}
ck_tile:gfx942 has no forward kernel for this problem: head dims 512/512 are above the largest, 256</skipped></testcase></testsuite></testsuites>
