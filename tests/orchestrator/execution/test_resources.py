"""What a cell asks of Ray."""

import pytest

from orchestrator.execution.resources import Resources
from tests.support.synthetic import write_sweep


@pytest.mark.usefixtures("shared_ray", "stored")
def test_a_cell_with_several_threads_reserves_memory_for_a_copy_of_its_prompts(orch, tmp_path, monkeypatch):
    asked = []

    def cell_options(resources, *given, waiting, options=Resources.cell_options):
        asked.append((options(resources, *given, waiting=0), options(resources, *given, waiting=1), given[-1]))
        return options(resources, *given, waiting=waiting)

    monkeypatch.setattr(Resources, "cell_options", cell_options)
    orch("sweep", write_sweep(tmp_path, experiments={"main": {"methods": "zs_pair"}}), "--ray").succeeded()
    alone, beside_another, text_bytes = asked[0]
    assert (alone["num_cpus"], beside_another["num_cpus"]) == (2, 1)
    assert alone["memory"] - beside_another["memory"] == text_bytes > 0
