"""The key-value store's workings: `values` reads a call's arguments, and `ring` moves them."""
