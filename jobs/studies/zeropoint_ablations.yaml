# Each of ZeroPoint's switches turned off, and positions turned on.
#   slotstack study zeropoint_ablations

variants:
  zeropoint: {job: zeropoint_char}
  no-write-competition: {job: zeropoint_char, settings: [model.write_competition=false]}
  no-write-gate: {job: zeropoint_char, settings: [model.write_gate=false]}
  no-read-norm: {job: zeropoint_char, settings: [model.read_norm=false]}
  empty-start: {job: zeropoint_char, settings: [model.learned_start=false]}
  fixed-decay: {job: zeropoint_char, settings: [model.learned_decay=false]}
  one-tier: {job: zeropoint_char, settings: [model.tiered=false]}
  with-positions: {job: zeropoint_char, settings: [model.positions=true]}

seeds: [0, 1, 2]
parameter_tolerance: 0.025
