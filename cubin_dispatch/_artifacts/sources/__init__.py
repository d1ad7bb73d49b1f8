"""The places that a bundle's files can come from. None of them is trusted."""
