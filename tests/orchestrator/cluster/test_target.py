"""Which cluster a command goes to, and the cluster files."""

import socket

import pytest
import yaml

from tests.support.command import ROOT
from tests.support.synthetic import write_sweep


@pytest.fixture
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def test_the_order_in_which_a_cluster_is_chosen(orch, tmp_path, monkeypatch, stored):
    def place(*options):
        return (
            orch("sweep", "sweep.yaml", "--dry-run", *options)
            .succeeded()
            .out.partition("It runs on ")[2]
            .partition(". ")[0]
        )

    write_sweep(tmp_path)
    assert place() == ""
    write_sweep(tmp_path, cluster="named.yaml")
    assert place() == str(tmp_path / "named.yaml")
    assert place("--cluster", "given.yaml") == str(tmp_path / "given.yaml")
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1")
    assert place("--cluster", "given.yaml") == "http://127.0.0.1:1"
    assert place("--address", "http://127.0.0.1:2") == "http://127.0.0.1:2"
    assert place("--address", "http://127.0.0.1:2", "--local") == ""


def test_a_cluster_that_is_not_up_starts_nothing_here(orch, tmp_path, stored, closed_port):
    write_sweep(tmp_path, cluster=str(ROOT / "cluster.yaml"))
    for options in ((), ("--cluster", "absent.yaml"), ("--address", f"http://127.0.0.1:{closed_port}")):
        done = orch("sweep", "sweep.yaml", *options)
        assert done.status == 2 and all(words in done.err for words in ("is not up", "ray up", "--local"))
    assert not (tmp_path / "results").exists()
    assert "no cluster file" in orch("sweep", "sweep.yaml", "--cluster", "sweep.yaml").refused().err
    assert "only a sweep on a cluster is a job" in orch("status").refused().err


@pytest.mark.parametrize("name", ["cluster.yaml", "cluster.aws.yaml"])
def test_a_cluster_file_is_valid_and_exposes_no_dashboard(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(yaml.safe_load((ROOT / name).read_text()))
    validate_config(config)
    assert config["auth"]["ssh_user"] and "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert not any("nightly" in line or "latest" in line for line in config["head_setup_commands"])


def test_the_aws_workers_are_gpu_spot_machines_that_scale_from_none():
    config = yaml.safe_load((ROOT / "cluster.aws.yaml").read_text())
    gpu = config["available_node_types"]["gpu"]
    assert config["provider"]["region"] and (gpu["min_workers"], gpu["resources"]["GPU"]) == (0, 1)
    assert gpu["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert all(kind["node_config"]["SecurityGroupIds"] for kind in config["available_node_types"].values())


def test_a_proxy_that_stands_before_a_dashboard_is_named(orch, monkeypatch, closed_port):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed_port}")
    monkeypatch.setenv("no_proxy", "")
    done = orch("status", "--address", f"http://127.0.0.2:{closed_port}")
    assert done.status == 2 and "add 127.0.0.2 to no_proxy" in done.err
    done = orch("status", "--address", f"http://localhost:{closed_port}")
    assert done.status == 2 and "proxy" not in done.err
