# The ZeroPoint paper's main result.
#   slotstack study zeropoint_comparison

variants:
  zeropoint: {job: zeropoint_char}
  control: {job: control_char}

seeds: [0, 1, 2]
parameter_tolerance: 0.025  # 115,240 against 112,480
