"""Entering the loop from `model.generate()`, and falling back to stock generation."""
