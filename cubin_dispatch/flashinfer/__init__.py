"""FlashInfer's names and signatures. Each argument is honoured, or refused by name."""

from . import decode, utils

__all__ = ["decode", "utils"]
