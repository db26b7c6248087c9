"""`js.sample`: the driver, the host loop, results and checkpoints."""
