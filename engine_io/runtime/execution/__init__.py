"""Carrying a plan out: binding its memory on a lane, running it, and handing the outputs back."""
