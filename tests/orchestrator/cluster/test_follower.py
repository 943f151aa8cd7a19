"""Bringing a run's folder back from the files that a job publishes."""

import shutil

import pytest

from orchestrator.cluster import relay
from orchestrator.cluster.relay import Follower
from orchestrator.runs.files import read_run
from tests.support.command import ROOT

RUN = next((ROOT / "tests/release/0.1.0").rglob("run.json")).parent


class FlakyLink:
    """Serves a folder of logs, and is lost at every fourth request."""

    def __init__(self, logs):
        self.logs, self.served = logs, []

    def job(self, job_id):
        return {"submission_id": job_id, "status": "SUCCEEDED"}

    def download(self, job, name, target):
        self.served.append(name)
        if len(self.served) % 4 == 0:
            raise ConnectionError
        target.write((self.logs / name).read_bytes())


def publish(tmp_path):
    (logs := tmp_path / "logs").mkdir()
    job = relay.Publisher(logs, "job")
    job.watch(tmp_path / "head" / RUN.name)
    shutil.copytree(RUN, tmp_path / "head" / RUN.name)
    job.close(0)
    return FlakyLink(logs)


def test_a_large_run_arrives_in_parts_over_a_link_that_keeps_breaking(tmp_path, monkeypatch):
    monkeypatch.setattr(relay, "_PART_BYTES", 8000)
    link, follower = publish(tmp_path), Follower("job", tmp_path / "results")
    parts = len(list(link.logs.glob("job.run.zip.*")))
    for _ in range((parts - 1) // 2):
        with pytest.raises(ConnectionError):
            follower.follow(link)
    assert parts > 4 and follower.follow(link) == 0
    assert read_run(tmp_path / "results" / RUN.name).metrics.equals(read_run(RUN).metrics)
