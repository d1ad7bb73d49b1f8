"""FlashInfer's names and signatures. Each argument is honoured, or refused by name."""

from . import decode, mla, prefill, utils

__all__ = ["decode", "mla", "prefill", "utils"]
