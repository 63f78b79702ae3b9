launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# ZeroPoint with as many parameters as delta_236m, on the same batches.
# It is narrower, because its head is not tied to its embedding.

extends: delta_236m

model:
  kind: zeropoint
  width: 1024
  layers: 12
  head_dim: 128
  slots: 32

optimizer:
  lr: 8e-4  # a usual rate at this size, and not a tuned one
# """
