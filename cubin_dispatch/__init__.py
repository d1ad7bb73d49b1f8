"""Prebuilt, checksum-verified attention kernels, launched through the CUDA driver API."""

__version__ = "0.1.0"
