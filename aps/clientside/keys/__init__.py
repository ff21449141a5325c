"""The key-value store's workings: `values` reads arguments as `moves`; `tables` queues them."""
