"""A long link, on kernels that have no netem: a tunnel that holds each packet for a while."""

import collections
import fcntl
import multiprocessing
import os
import select
import struct
import subprocess
import time

NEAR, FAR = "10.1.0.1", "10.1.0.2"  # what listens on NEAR is reached, the long way, at FAR
DEVICE = "far"
TUNSETIFF, TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


def lay(round_trip):
    """Make the link, for as long as this process lives. Returns its device."""
    tunnel = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(tunnel, TUNSETIFF, struct.pack("16sH22x", DEVICE.encode(), TUN_WITHOUT_HEADER))
    for command in f"address add {NEAR} peer {FAR} dev {DEVICE}", f"link set {DEVICE} up":
        subprocess.run(["ip", *command.split()], check=True)
    multiprocessing.Process(target=reflect, args=(tunnel, round_trip / 2), daemon=True).start()
    return DEVICE


def reflect(tunnel, delay):
    held = collections.deque()
    while True:
        patience = max(held[0][0] - time.monotonic(), 0) if held else None
        if select.select([tunnel], [], [], patience)[0]:
            packet = os.read(tunnel, 65536)
            # Exchanging source and destination leaves every checksum right.
            turned = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
            held.append((time.monotonic() + delay, turned))
        while held and held[0][0] <= time.monotonic():
            os.write(tunnel, held.popleft()[1])
