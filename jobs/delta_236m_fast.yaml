launcher: 0; from slotstack.trainer.launch import main; main(); r"""
# The card's model with Muon, on 1.3 times fewer tokens than the card's recipe.
# That ratio and these rates come from small models; docs/speed.md has the evidence.

extends: delta_236m

train:
  steps: 29_343

optimizer:
  name: muon
  lr: 1e-3

engine:
  name: ddp  # Muon needs whole matrices, and the ranks share its work
# """
