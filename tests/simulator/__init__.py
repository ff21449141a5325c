"""aps's real clients and servers, in one process on virtual time, under faults that a seed picks.

docs/internals/simulator.md says how to run it, and how to add an operation or a fault.
"""
