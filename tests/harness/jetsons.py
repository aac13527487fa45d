"""Stand-ins for Jetsons: a real sshd on loopback, with the TensorRT double behind it."""

import getpass
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from doubles import tensorrt_environment

# JetPack 5's Python where .ci/run has built it.
PYTHON = os.environ.get("QUALIFY_TEST_PYTHON38", sys.executable)
NANO, AGX = "orin-nano-8gb", "agx-orin-64gb"
BOARDS = {
    NANO: ("NVIDIA Orin Nano Developer Kit", "nvidia,p3768-0000+p3767-0005\0nvidia,tegra234", 7620),
    AGX: ("Jetson AGX Orin Developer Kit", "nvidia,p3737-0000+p3701-0005\0nvidia,tegra234", 62800),
    "agx-thor-128gb": ("NVIDIA Jetson AGX Thor Developer Kit", "nvidia,tegra264", 125770),
}
# Python runs this at its start, and then finds a Jetson's files.
_SITE = """
import json, os, pathlib
files, read_text = json.loads(os.environ["JETSON_FILES"]), pathlib.Path.read_text
pathlib.Path.read_text = lambda path, *a, **k: files.get(str(path)) or read_text(path, *a, **k)
exec(os.environ.get("JETSON_PATCH", ""))
"""
# A ProxyCommand that cuts the connection after so many bytes in one direction.
_RELAY = """
import os, select, socket, sys
server = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
left = {0: int(sys.argv[2]), server: int(sys.argv[3])}
while min(left.values()) > 0:
    for source in select.select(list(left), [], [])[0]:
        data = os.read(0, 4096) if source == 0 else server.recv(4096)
        left[source] = left[source] - len(data) if data else 0
        server.sendall(data) if source == 0 else os.write(1, data)
"""


def jetson_files(module, l4t="35.4.1"):
    board, compatible, megabytes = BOARDS[module]
    major, _, revision = l4t.partition(".")
    return {
        "/etc/nv_tegra_release": f"# R{major} (release), REVISION: {revision}, GCID: 1",
        "/proc/device-tree/model": f"{board}\0",
        "/proc/device-tree/compatible": f"{compatible}\0",
        "/proc/meminfo": f"MemTotal: {megabytes * 1024} kB",
        "/var/lib/nvpmodel/status": "pmode:0000",
        "/etc/nvpmodel.conf": "< POWER_MODEL ID=0 NAME=15W >",
    }


def jetson_environment(home, module, l4t="35.4.1", patch="", **switches):
    """The variables with which a Python process takes itself to be on this module."""
    (home / "tmp").mkdir(parents=True, exist_ok=True)
    (home / "sitecustomize.py").write_text(_SITE)
    variables = tensorrt_environment("8.5", **switches)
    variables["PYTHONPATH"] += f"{os.pathsep}{home}"
    variables |= {"JETSON_FILES": json.dumps(jetson_files(module, l4t)), "JETSON_PATCH": patch}
    return variables | {"HOME": str(home), "TMPDIR": str(home / "tmp"), "XDG_CACHE_HOME": ""}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Sshd:
    """It lets one key in, and runs each command with the variables of the device that is named."""

    def __init__(self, folder):
        program = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
        if not program:
            pytest.skip("there is no sshd; .ci/run installs it")
        self.folder, self.port = folder, free_port()
        for key in ("host", "user", "stranger"):
            command = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key]
            subprocess.run(command, check=True)
        (folder / "known_hosts").write_text(f"jetson {(folder / 'host.pub').read_text()}")
        (folder / "relay.py").write_text(_RELAY)
        (folder / "enter").write_text(
            '''echo "Welcome."; . "$DEVICE"; exec sh -c "$SSH_ORIGINAL_COMMAND"'''
        )
        settings = {
            "ListenAddress": f"127.0.0.1:{self.port}",
            "HostKey": folder / "host",
            "AuthorizedKeysFile": folder / "user.pub",
            "PidFile": "none",
            "StrictModes": "no",
            "AcceptEnv": "DEVICE",
            "AllowTcpForwarding": "local",
            "PermitOpen": f"127.0.0.1:{self.port}",
            "ForceCommand": f"sh {folder / 'enter'}",
        }
        (folder / "sshd_config").write_text("".join(f"{k} {v}\n" for k, v in settings.items()))
        if os.geteuid() == 0:
            Path("/run/sshd").mkdir(exist_ok=True)
        log = folder / "log"
        log.touch()
        self._process = subprocess.Popen([program, "-D", "-f", folder / "sshd_config", "-E", log])
        wait_until(lambda: "listening" in log.read_text() or self._process.poll() is not None)
        assert self._process.poll() is None, log.read_text()

    def close(self):
        self._process.terminate()
        self._process.wait()


class Fleet:
    """One test's devices. Its `ssh` is the real one, with a config that names only those."""

    def __init__(self, sshd, folder):
        self._sshd, self._folder, self._hosts = sshd, folder, {}
        (folder / "bin").mkdir(parents=True)
        wrapper = folder / "bin/ssh"
        wrapper.write_text(f'#!/bin/sh\nexec {shutil.which("ssh")} -F {folder}/config "$@"\n')
        wrapper.chmod(0o755)
        self.path = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"

    def add(self, name, module, ssh=(), home=None, **options):
        """Add a device, or change it. `ssh` holds settings of its host in the config."""
        variables = jetson_environment(self.home(home or name), module, **options)
        variables["PATH"] = f"{Path(PYTHON).parent}:/usr/bin:/bin"
        script = self._folder / f"{name}.env"
        script.write_text("".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()))
        self._hosts[name] = {
            "HostName": "127.0.0.1",
            "Port": self._sshd.port,
            "User": getpass.getuser(),
            "IdentityFile": self._sshd.folder / "user",
            "IdentitiesOnly": "yes",
            "HostKeyAlias": "jetson",
            "UserKnownHostsFile": self._sshd.folder / "known_hosts",
            "SetEnv": f"DEVICE={script}",
        } | dict(ssh)
        lines = []
        for host, settings in self._hosts.items():
            lines += [f"Host {host}", *(f"  {key} {value}" for key, value in settings.items())]
        (self._folder / "config").write_text("\n".join(lines) + "\n")

    def cut_after(self, sent=1 << 40, received=1 << 40):
        """Settings for `add` with which the connection breaks after so many bytes."""
        relay = self._sshd.folder / "relay.py"
        return {"ProxyCommand": f"{sys.executable} {relay} {self._sshd.port} {sent} {received}"}

    def home(self, name):
        return self._folder / name

    def left_on(self, name):
        """What the replay has left on a device, by the first part of its path in the bundle."""
        return {path.name for path in self.home(name).glob(".cache/qualify-replay/*/*")}
