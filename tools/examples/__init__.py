"""Programs that the documentation walks through."""
