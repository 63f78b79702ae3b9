"""`slotstack bench` and `slotstack check` try jobs on this machine's devices."""
