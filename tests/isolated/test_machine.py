"""What an embedded sweep does to its machine: its sockets, and a disk that fills up."""

import ipaddress
import os
import re
import signal
import subprocess

import pytest
import requests
from polars.testing import assert_frame_equal

from tests.support.command import metrics_of, statuses
from tests.support.processes import alive, running, wait_for
from tests.support.study import write_study


def test_a_sweep_and_its_dashboard_stay_on_loopback(tmp_path):
    images = write_study(tmp_path)
    (home := tmp_path / "home").mkdir()  # an ordinary one, in which nothing keeps Ray from probing
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {"HOME": str(home)}
    trace = (
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=bind,connect,sendto,sendmmsg",
        "-s0",
        "-o",
        tmp_path / "trace",
    )
    with running("sweep", "sweep.yaml", "--keep-alive", cwd=tmp_path, env=env, prefix=trace) as sweep:
        sweep.until("The dashboard stays open")
        session = requests.Session()
        session.trust_env = False
        session.headers["Authorization"] = f"Bearer {(home / '.ray/auth_token').read_text().strip()}"
        url = re.search(r"http://127\S+", sweep.output)[0]

        def names():
            return {task["name"] for task in session.get(f"{url}/api/v0/tasks").json()["data"]["result"]["result"]}

        wait_for(lambda: {"load m0", "embed images m0", "cell m0/toy/spherical/sample"} <= names(), 30)
        (exporter, *_) = session.get(f"{url}/api/prometheus/sd").json()[0]["targets"]
        counts = rf"(?s)(?=.*ray_orch_images_total\S* {images}\.0)(?=.*ray_orch_cells_total\S* 6\.0)"
        wait_for(lambda: re.match(counts, session.get(f"http://{exporter}/metrics").text), 60)

        driver, *others = sweep.descendants()
        driver.send_signal(signal.SIGINT)
        assert sweep.status() == 0 and not alive(others)
    found = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', (tmp_path / "trace").read_text()))
    addresses = [getattr(address, "ipv4_mapped", None) or address for address in map(ipaddress.ip_address, found)]
    assert addresses and [address for address in addresses if not address.is_loopback] == []


@pytest.mark.parametrize("option", ["--cache", pytest.param("--results", marks=pytest.mark.slow)])
def test_a_full_disk_damages_nothing(orch, tmp_path, option):
    write_study(tmp_path)
    (small := tmp_path / "small").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "small", small], check=True)
    arguments = ("sweep", "sweep.yaml", option, small / "results")
    run = small if option == "--results" else tmp_path
    assert orch(*arguments, "--only", "weighting=sample").status == 0
    before = metrics_of(run)
    with pytest.raises(OSError, match="No space"):
        (small / "filler").write_bytes(bytes(5 << 20))

    done = orch(*arguments)
    assert done.status == 1 and "No space left on device" in done.err and "Traceback" not in done.err
    assert_frame_equal(metrics_of(run).filter(weighting="sample"), before)
    assert orch("report", run / "results/test").status == 0 and not list(small.rglob("*.part"))

    (small / "filler").unlink()
    assert orch(*arguments).status == 0 and statuses(run)[1::2] == ["cached"] * 3
    after = metrics_of(run)
    assert orch("sweep", "sweep.yaml", "--cache", "clean", "--results", "clean/results").status == 0
    assert_frame_equal(after, metrics_of(tmp_path / "clean"), check_exact=True)
    subprocess.run(["umount", "--lazy", small], check=True)
