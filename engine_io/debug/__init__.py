"""Looking at tensors and engines: statistics, comparison, timing, and how each is drawn."""
