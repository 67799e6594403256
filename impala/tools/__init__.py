"""Commands that work from a checkpoint or from logs. Each has `Options` and `main`."""
