"""What each release gave its users, which every later one must keep."""
