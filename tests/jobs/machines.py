"""Machines made of Linux namespaces, each with its own network, processes, host name and disk.

They are joined by a bridge in one more namespace, which has no route out. None of this needs root.
"""

import os
import shlex
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

TMP = Path("/tmp")
_KINDS = ("--net", "--mount", "--uts", "--ipc", "--pid")
_OWN_PROCESSES = ("--fork", "--kill-child", "--mount-proc")
_PROBE = "ip link add name switch type bridge; ip link add name near type veth peer name far; hostname probe"
# What the calling shell or a local run has set, which a machine of a cluster would not have.
_NOT_INHERITED = ("RAY", "GLOO_", "VLLM_", "XDG_", "KUBERNETES_", "MLFLOW_")


def skip_without_namespaces():
    command = [
        "unshare",
        "--user",
        "--map-root-user",
        *_KINDS,
        *_OWN_PROCESSES,
        "nsenter",
        "sh",
        "-ec",
        _PROBE,
    ]
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"Namespaces cannot be made here: {getattr(error, 'stderr', error)}")


@contextmanager
def _held(command, script):
    """Run a script in new namespaces, and yield the shell that holds them. It ends with this process."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen([*command, "bash", "-ec", f"{script}\necho ready; read"], **pipes) as process:
        assert process.stdout.readline() == "ready\n", f"This failed:\n{script}"
        yield (*process.children(), process)[0]


def _inside(holder, *kinds):
    return ["nsenter", f"--target={holder.pid}", "--preserve-credentials", "--user", *kinds]


class Network(ExitStack):
    """A context whose machines end with it. They share `storage`, and can read the `read_only` folders."""

    def __init__(self, folder, storage, read_only, environment):
        super().__init__()
        self.folder, self.storage, self.read_only = folder, storage, read_only
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        private = {"HOME": "/tmp/home", "RAYPIPE_HOME": "/tmp/home/raypipe", "TMPDIR": "/tmp"}
        self.environment, self.machines = inherited | private | environment, []
        bridge = "ip link add name switch type bridge; ip link set switch up"
        self.switch = self.enter_context(_held(["unshare", "--user", "--map-root-user", "--net"], bridge))

    def add(self, name):
        # 192.0.2.0/24 is reserved for examples, so no real host has such an address.
        self.machines.append(Machine(self, name, f"192.0.2.{len(self.machines) + 1}"))
        return self.machines[-1]

    def link(self, arguments):
        subprocess.run([*_inside(self.switch, "--net"), "ip", "link", *arguments.split()], check=True)


class Machine:
    """One machine. Its /tmp is the folder `disk`, which the others cannot see."""

    def __init__(self, network, name, address):
        self.name, self.address, self.disk, self._network = name, address, network.folder / name, network
        (self.disk / "home").mkdir(parents=True)
        # As on Debian, the host's own name stands for a loopback address.
        (self.disk / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        command = [*_inside(network.switch, "--net"), "unshare", *_KINDS, *_OWN_PROCESSES]
        self._init = network.enter_context(_held(command, f"hostname {name}\n{self._mounts()}"))
        self._commands = []
        network.callback(self._end)
        network.link(f"add name {name} type veth peer name eth0 netns {self._init.pid}")
        network.link(f"set dev {name} master switch up")
        script = f"ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up"
        subprocess.run([*_inside(self._init, "--net"), "sh", "-ec", script], check=True)

    def _mounts(self):
        """Return a script that leaves only the machine's own folders and the storage writable."""
        network, commands = self._network, []
        for path in (*network.read_only, network.storage):
            place = self.disk / path.relative_to(TMP) if path.is_relative_to(TMP) else path
            place.mkdir(parents=True, exist_ok=True)
            access = "--read-write" if path == network.storage else "--read-only"
            commands.append(["mount", "--bind", access, path, place])
        commands += [
            ["mount", "--bind", self.disk / "hosts", "/etc/hosts"],
            ["mount", "--rbind", self.disk, TMP],
            ["mount", "--types", "tmpfs", "shm", "/dev/shm"],
            ["mount", "--options", "remount,bind,ro", "/"],
        ]
        return "\n".join(shlex.join(map(str, command)) for command in commands)

    def start(self, command, log):
        with log.open("w") as output:
            process = subprocess.Popen(
                [*_inside(self._init, *_KINDS), "env", "--chdir=/tmp/home", *command],
                env=self._network.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._commands.append(process)
        return process

    def runs(self, process):
        """Return whether the kernel has this process in the machine's network namespace."""
        return Path(f"/proc/{process.pid}/ns/net").samefile(f"/proc/{self._init.pid}/ns/net")

    def disconnect(self):
        self._network.link(f"set dev {self.name} down")

    def reconnect(self):
        self._network.link(f"set dev {self.name} up")

    def kill(self):
        """Stop as in a power cut: the link goes first, so that no peer is told of a closed socket."""
        self.disconnect()
        self._end()

    def _end(self):
        with suppress(psutil.NoSuchProcess):
            self._init.kill()  # The kernel ends all the processes of a namespace with its first.
        for process in self._commands:
            process.wait(60)
