# Exact recall of key-value pairs, at the rate and length that the paper suggests for a rerun.
#   slotstack study zeropoint_recall

variants:
  zeropoint: {job: zeropoint_char}
  control: {job: control_char}
  hybrid: {job: zeropoint_char, settings: [model.mixer=hybrid]}

settings:
  - data.source=key-value-recall
  - data.validation_source=null
  - data.validation_tokens=262144
  - data.mix_steps=1
  - train.steps=8000
  - optimizer.lr=1e-3
  - validation.every_steps=2000

seeds: [0, 1, 2]
parameter_tolerance: 0.025
measure: recall
