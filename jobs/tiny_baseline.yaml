launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The transformer that matches tiny.

extends: tiny

model:
  kind: transformer
  match: width
# """
