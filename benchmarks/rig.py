"""What the benchmarks share: runs taken side by side, and a link of a given speed."""

import os
import statistics
import subprocess
import sys

PORT = 7000  # of the server behind a shaped link


def side_by_side(title, contenders, unit, rounds=3):
    """Run each of `{name: measure}` in turn, `rounds` times over. Print and return the medians."""
    samples = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, measure in contenders.items():
            samples[name].append(measure())
    medians = {name: statistics.median(values) for name, values in samples.items()}
    print(title)
    for name, values in samples.items():
        ratio = medians[name] / next(iter(medians.values()))
        spread = f"{min(values):.4g} to {max(values):.4g}"
        print(f"  {name:<28}{medians[name]:>10.4g} {unit}  ({spread})  {ratio:.3f} x", flush=True)
    return medians


def isolate(rate=None):
    """Start this program again in a network namespace that has only loopback. Needs root.

    With a `rate` such as "1gbit", traffic to PORT and traffic from it each get that much.
    """
    if not os.environ.get("APS_BENCH_ISOLATED"):
        command = ["unshare", "--net", sys.executable, *sys.argv]
        os.execvpe("unshare", command, os.environ | {"APS_BENCH_ISOLATED": "1"})
    commands = ["ip link set lo up"]
    if rate:
        commands += ["ip link set lo mtu 9000", "tc qdisc add dev lo root handle 1: htb"]
        for lane, end in ("1:1", "dport"), ("1:2", "sport"):
            commands += [
                f"tc class add dev lo classid {lane} htb rate {rate} burst 256k cburst 256k "
                "quantum 60000",
                f"tc filter add dev lo protocol ip u32 match ip {end} {PORT} 0xffff flowid {lane}",
            ]
    for command in commands:
        subprocess.run(command.split(), check=True)
