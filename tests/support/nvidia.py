"""An `nvidia-smi` that answers for cards which are not there."""

import os
import sys

_SCRIPT = """#!{python}
import sys
fields = sys.argv[1].partition("=")[2].split(",")
if {failure!r} or ({old!r} and "compute_cap" in fields):
    print({failure!r} or 'Field "compute_cap" is not a valid field to query.')
    sys.exit(2)
for index, (name, capability) in enumerate({cards!r}):
    known = dict(index=index, uuid=f"GPU-{{index}}abc", driver_version={driver!r}, compute_cap=capability)
    known.update(count=1, name=name)
    print(*(known[field] for field in fields), sep=", ")
"""


def install_nvidia_smi(folder, monkeypatch, driver="580.65.06", cards=(("NVIDIA A100-SXM4-80GB", "8.0"),), failure=""):
    """Put it first on the PATH. Drivers before 510 do not know the field `compute_cap`."""
    (programs := folder / "bin").mkdir(exist_ok=True)
    old = int(driver.partition(".")[0]) < 510
    script = _SCRIPT.format(python=sys.executable, driver=driver, cards=list(cards), failure=failure, old=old)
    (programs / "nvidia-smi").write_text(script)
    (programs / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{programs}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
