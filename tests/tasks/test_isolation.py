"""A user's code in a process of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib import import_module
from pathlib import Path

import psutil
import pytest

from tasks.errors import PluginError
from tasks.isolation import PRELOADED, Isolated
from tests.support.processes import alive, wait_for


def isolated(module, seconds=600):
    """A module of the standard library, whose functions are the methods."""
    return Isolated(import_module, [module], limit=(seconds, "--limit"))


def test_each_process_starts_in_the_callers_folder_and_environment_and_keeps_its_changes(tmp_path, monkeypatch):
    for word in ("first", "second"):
        (tmp_path / word).mkdir()
        monkeypatch.chdir(tmp_path / word)
        monkeypatch.setenv("WORD", word)
        with closing(isolated("os")) as process:
            assert (process.call("getcwd"), process.call("getenv", "WORD")) == (str(tmp_path / word), word)
            process.call("chdir", "/")
            assert process.call("getcwd") == "/" != str(Path.cwd())


def test_a_deleted_working_folder_does_not_matter(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    with closing(isolated("math")) as process:
        assert process.call("sqrt", 4) == 2


def test_an_error_a_hang_and_a_death_are_each_named_with_what_was_printed():
    with closing(isolated("builtins", seconds=1)) as process:
        for code, words in (("{}['a']", "KeyError"), ("while 1: pass", "--limit"), ("exit(3)", "SystemExit")):
            with pytest.raises(PluginError, match=words) as raised:
                process.call("exec", f"print('so far')\n{code}")
            assert raised.value.__notes__[0].startswith("so far\nTraceback")
        for _ in range(2):
            with pytest.raises(PluginError, match="status -9"):
                process.call("exec", "import os; os.kill(os.getpid(), 9)")


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_process_ends_with_those_that_it_started(how):
    process = isolated("os")
    family = [psutil.Process(process.call("getpid"))]
    family.append(psutil.Process(process.call("spawnlp", os.P_NOWAIT, "sleep", "sleep", "600")))
    if how == "closed":
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(process.call, "system", "sleep 600")
            wait_for(lambda: len(family[0].children()) == 2)
            process.close()
            assert isinstance(waiting.exception(), PluginError)
    else:
        del process
    wait_for(lambda: not alive(family))


def test_the_server_does_not_start_cuda():
    script = f"""
import importlib, torch
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: exit("CUDA was started")
for module in {PRELOADED}: importlib.import_module(module)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
