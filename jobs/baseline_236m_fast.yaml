launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The transformer that matches delta_236m_fast.

extends: delta_236m_fast

model:
  kind: transformer
  match: width
# """
