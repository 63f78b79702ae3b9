launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The transformer that matches delta_48m.

extends: delta_48m

model:
  kind: transformer
  match: width
# """
