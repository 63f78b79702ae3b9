"""`slotstack compare` and `slotstack study` say which of several jobs is better."""
