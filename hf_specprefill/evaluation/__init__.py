"""Measuring speed, parity with stock generation, and the accuracy of compression."""
