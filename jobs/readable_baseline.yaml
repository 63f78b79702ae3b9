launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The transformer that matches readable.

extends: readable

model:
  kind: transformer
  match: width
# """
