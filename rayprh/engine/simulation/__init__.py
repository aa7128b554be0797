"""A discrete-event simulation that drives the real scheduler on a virtual clock. It does not import Ray."""
