launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# A transformer with as many parameters as delta_236m, on the same batches.
# Its FFN width is worked out from model.width and model.layers, so overriding them keeps the match.

extends: delta_236m

model:
  kind: transformer
  match: width

optimizer:
  lr: 8e-4  # a usual rate at this size, and not a tuned one: `slotstack study baseline_236m` tunes
# """
