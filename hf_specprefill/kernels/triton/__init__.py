"""Triton kernels for GPUs: tree attention, attention scoring and cache compaction."""
