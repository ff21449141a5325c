"""Rules compiled for a device, and the memory that they work on.

`base` is what the store asks of a device; `cpu` and `cuda` provide it. `source` turns a
rule into the text that both compile, and `codec` checks and converts blocks on the host.
"""
