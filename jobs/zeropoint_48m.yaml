launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# ZeroPoint with as many parameters as delta_48m, on the same batches.

extends: delta_48m

model:
  kind: zeropoint
  width: 384
  layers: 7
  head_dim: 128
  slots: 16
# """
