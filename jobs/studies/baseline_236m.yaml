# Is the 236M slot-stack worse than a transformer of its size?
#   slotstack study baseline_236m

variants:
  slotstack: {job: delta_236m}
  transformer: {job: baseline_236m}

learning_rates: [2e-4, 4e-4, 8e-4, 1.6e-3, 3.2e-3]
sweep_settings: [train.steps=3815]  # a tenth of a run for each rate
seeds: [0, 1, 2]
