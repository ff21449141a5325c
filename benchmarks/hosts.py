"""Several hosts on one machine: network namespaces, joined pair by pair or through a router."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

from aps.base.processes import Family


def enter():
    """Start this program again where it has no network, and where nothing can outlive it."""
    if os.getpid() != 1:
        alone = ["--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
        os.environ["PATH"] += ":/usr/sbin"
        os.execvp("unshare", ["unshare", *alone, sys.executable, *sys.argv])


class Host(Family):
    """What it spawns sees its network. Host 1 is this program's own."""

    def __init__(self, number):
        super().__init__(grace=0)
        self.number, self.ip, self.pid = number, f"10.0.0.{number}", os.getpid()
        if number > 1:
            holder = ["unshare", "--net", "sh", "-c", "echo; exec sleep infinity"]
            child = super().spawn(holder, stdout=subprocess.PIPE)
            child.stdout.readline()
            self.pid = child.pid

    def spawn(self, command, **options):
        return super().spawn(self._inside(*command), **options)

    def configure(self, tool, commands):
        script = "".join(f"{command}\n" for command in commands)
        subprocess.run(self._inside(tool, "-batch", "-"), input=script, text=True, check=True)

    def shape(self, link, rate):
        limit = f"htb rate {rate} burst 256k cburst 256k quantum 60000"
        root = f"qdisc add dev {link} root handle 1: htb default 1"
        self.configure("tc", [root, f"class add dev {link} classid 1:1 {limit}"])

    def start_etcd(self, folder):
        url = f"http://{self.ip}:2379"
        options = f"--listen-client-urls={url}", f"--advertise-client-urls={url}"
        return self.spawn(["etcd", f"--data-dir={folder}", *options], stderr=subprocess.DEVNULL)

    def _inside(self, *command):
        return ["nsenter", f"--net=/proc/{self.pid}/ns/net", *command]


@contextlib.contextmanager
def network(count, rate=None):
    """Yield the hosts. With a `rate` such as "1gbit", each link carries that much each way."""
    with contextlib.ExitStack() as stack:
        hosts = [stack.enter_context(Host(number + 1)) for number in range(count)]
        ends = {(a, b): f"to{b.number} netns {a.pid} mtu 9000" for a in hosts for b in hosts}
        pairs = itertools.combinations(hosts, 2)
        hosts[0].configure(
            "ip", (f"link add {ends[a, b]} type veth peer name {ends[b, a]}" for a, b in pairs)
        )
        for host in hosts:
            links = {f"to{other.number}": other.ip for other in hosts if other is not host}
            commands = ["link set lo up", f"address add {host.ip}/32 dev lo"]
            for link, ip in links.items():
                commands += [f"link set {link} up", f"route add {ip} dev {link} src {host.ip}"]
            host.configure("ip", commands)
            for link in links if rate else ():
                host.shape(link, rate)
        yield hosts


@contextlib.contextmanager
def switched(count, rate):
    """Yield hosts that each have one link, of that rate each way, to a router in this program's.

    `rate` may be a list, with one for each host.
    """
    rates = rate if isinstance(rate, list) else [rate] * count
    with contextlib.ExitStack() as stack:
        router, *hosts = [stack.enter_context(Host(number + 1)) for number in range(count + 1)]
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        router.configure("ip", ["link set lo up", f"address replace {router.ip}/32 dev lo"])
        for host, own_rate in zip(hosts, rates, strict=True):
            port = f"to{host.pid}"
            pair = f"{port} mtu 9000 type veth peer name up0 netns {host.pid} mtu 9000"
            route = f"route replace {host.ip} dev {port} src {router.ip}"
            router.configure("ip", [f"link add {pair}", f"link set {port} up", route])
            own = f"address add {host.ip}/32 dev up0", "link set up0 up", "link set lo up"
            host.configure("ip", [*own, f"route add default via {router.ip} dev up0 onlink"])
            router.shape(port, own_rate)
            host.shape("up0", own_rate)
        yield hosts


@contextlib.contextmanager
def partition(host, others):
    """Packets between them vanish without a word, by being sent to a card that doesn't exist."""
    pairs = [pair for other in others for pair in ((host, other), (other, host))]
    for a, b in pairs:
        a.configure("ip", [f"neigh replace {b.ip} dev to{b.number} lladdr 02:00:00:00:00:00"])
    try:
        yield
    finally:
        for a, b in pairs:
            a.configure("ip", [f"neigh del {b.ip} dev to{b.number}"])
