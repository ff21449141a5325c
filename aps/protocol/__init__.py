"""The wire format of docs/protocol.md, with no I/O: `frames` for blocks, `messages` for control."""
