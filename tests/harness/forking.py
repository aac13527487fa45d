"""Starts `python -m MODULE` by a fork from a process that has PyTorch imported.

That import takes longer than a tiny model's whole run, and the harness makes hundreds.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import runpy
import subprocess
import sys
from functools import cache, partial
from pathlib import Path
from unittest import mock

HERE = str(Path(__file__).parent)
_POPEN = subprocess.Popen


@cache
def _server():
    multiprocessing.set_forkserver_preload(["preloaded"])
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), HERE]))
    with mock.patch.dict(os.environ, {"PYTHONPATH": path, "PYTHONHASHSEED": "0"}):
        multiprocessing.forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _become(arguments, folder, env, stdin, log):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    os.dup2(stdin.fileno(), 0)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    sys.stdin, sys.stdout, sys.stderr = map(partial(open, buffering=1), (0, 1, 2), "rww")
    sys.argv, sys.dont_write_bytecode = arguments, False
    sys.path[:] = [folder, *(place for place in sys.path if place != HERE)]
    sys.meta_path[:] = [hook for hook in sys.meta_path if "pytest" not in hook.__module__]
    sys.modules.pop(arguments[0], None)  # pytest may have imported it, with a loader of its own.
    with exporters_forked(multiprocessing.get_context("fork")):
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)


class Forked:
    """As much of `Popen` as is used. Both streams go to the file `stdout`."""

    def __init__(self, command, *, stdout, env, cwd=".", context=None, **_):
        arguments, (reader, writer) = (
            command[command.index("-m") + 1 :],
            multiprocessing.Pipe(False),
        )
        job = (arguments, os.path.abspath(cwd), dict(env), reader, stdout.name)
        self._process = (context or _server()).Process(target=_become, args=job)
        with reader, writer:
            self._process.start()
            self.stdin = os.fdopen(os.dup(writer.fileno()), "wb")
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self.wait()
        self.stdin.close()


def exporters_forked(context=None):
    class Popen(_POPEN):
        def __new__(cls, command, *args, **options):
            if str(command[-1]).endswith(("qualify.candidate.exporters", "path_reader")):
                return Forked(command, context=context, **options)
            return super().__new__(cls)

    return mock.patch("subprocess.Popen", Popen)
