"""What we know of model families: which ones can run packed trees exactly, and the shape of their layers."""
