"""From what a caller passes to a plan: reading it, checking it, and choosing the way of each tensor."""
