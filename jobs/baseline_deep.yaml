launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The transformer that matches delta_deep by depth: 35 layers of the usual shape.

extends: delta_deep

model:
  kind: transformer
  match: depth
# """
