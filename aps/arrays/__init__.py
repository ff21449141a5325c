"""The caller's arrays, used in place as one flat run of bytes.

`buffer` joins tensors end to end. `host` and `gpu` reach a range of one tensor's elements.
"""
