"""A backup is its primary's store, fed the same `ops` in the same order.

The primary's end is a `feed`, and the other is `backup`.
"""
