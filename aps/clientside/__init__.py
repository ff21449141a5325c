"""The client's engine, behind `aps.Client`, `aps.KVStore` and the adapters."""
