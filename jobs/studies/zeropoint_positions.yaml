# Loss by position out to 4,096, after training at 64.
#   slotstack study zeropoint_positions

variants:
  zeropoint: {job: zeropoint_char}
  control: {job: control_char}
  hybrid: {job: zeropoint_char, settings: [model.mixer=hybrid]}

seeds: [0, 1, 2]
parameter_tolerance: 0.025
measure: positions
