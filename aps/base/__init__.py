"""What knows nothing of tables: errors, limits, addresses, loops and processes."""
