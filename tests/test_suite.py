"""Rules for the tests themselves."""

from tests.support.command import ROOT
from tests.support.unasserted import unasserted_calls


def test_every_call_of_orch_asserts_its_exit_status():
    files = (ROOT / "tests").rglob("*.py")
    assert [f"{file}:{call.lineno}" for file in files for call in unasserted_calls(file.read_text())] == []


def test_such_a_call_is_found():
    source = "def test():\n orch('a')\n done = orch('b')\n done = orch('c')\n assert done.status == orch('d').out"
    assert sorted(call.args[0].value for call in unasserted_calls(source)) == ["a", "b", "d"]
