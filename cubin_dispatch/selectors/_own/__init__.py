"""What the bundles that we compile ourselves have in common, whatever their family."""
