"""The ways to run a pass: one native call, the model's own code on a view, or a CUDA graph."""
