"""The checks of `orch doctor`, on each machine, on a cluster as a whole, and on a sweep's weights, data and work.

They take seconds, download no weights, and embed nothing. Ray rejects a node whose Python or Ray version differs from
the head's, and says so only in a log.
"""

import os
import platform
import shutil
import socket
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import yaml
from rich.filesize import decimal

from orchestrator.cache.store import Cache
from orchestrator.planning.images_read import rows_read
from orchestrator.planning.selection import Selection
from orchestrator.sources.dataset import Dataset, listed
from orchestrator.sources.encoded import EncodedSource
from orchestrator.sources.preflight import Preflight
from orchestrator.sweepfile.schema import Sweep
from tasks.checkpoints.hub import HubFile
from tasks.embeddings import prompts_needed
from tasks.encoders.base import EncoderSpec, Lookup
from tasks.errors import InputError, NotDownloadedError, NotFetchedError, WeightsError, counted, first_line
from tasks.hardware.cards import Probe, probe_machine, usable_cores
from tasks.images.decoding import BadImageError, decode

# A level and a statement. A problem would stop or cripple a sweep, and its statement also says how to fix it.
Finding = tuple[Literal["ok", "warning", "PROBLEM"], str]
Writes = Mapping[str, tuple[Path, int]]  # by the setting that chooses a folder, that folder and the bytes to be written

_SPARE_BYTES = 2 * 10**9  # for what is not counted, such as Ray's logs and half-written files
_NODE_SECONDS, _SSH_SECONDS = 240.0, 30  # within which a node, and a host that has not joined, must answer
_LAUNCHER_FILE = "~/ray_bootstrap_config.yaml"  # `ray up` leaves the cluster file on the head under this name
_SSH_OPTIONS = ("BatchMode=yes", "ConnectTimeout=5", "StrictHostKeyChecking=accept-new", "LogLevel=ERROR")
_SSH_FAILED = 255
_VERSIONS = "import importlib.metadata as m, sys; print('%d.%d' % sys.version_info[:2], m.version('ray'))"
_LOG = "The launcher's log on the head says more: `ray monitor CLUSTER_FILE`."
_SAMPLES = 50
_VECTOR_BYTES = 4 * 1024  # a model's width is known only once it is loaded, so a large one is assumed
_RESULT_BYTES, _RESULT_BYTES_PER_IMAGE = 60_000, 12


class Machine(NamedTuple):
    """A machine's `name`, its `versions` of Python, Ray and torch, and the `findings` about it."""

    name: str
    versions: Mapping[str, str]
    findings: Sequence[Finding]


def examine_machine(files: Mapping[HubFile, str], writes: Writes, *, use_gpus: bool, ray_gpus: int | None) -> Machine:
    """Check this machine.

    Args:
        files: The files that it needs from the Hub, each with the name of its model.
        writes: What else it would write.
        use_gpus: Whether to check its GPUs.
        ray_gpus: How many GPUs Ray counts here, if this is a node of a cluster.
    """
    from huggingface_hub import constants, get_token

    probe, to_download = probe_machine(), 0
    versions = {"Python": "{}.{}".format(*platform.python_version_tuple()), "Ray": metadata.version("ray")}
    software = f"Python {platform.python_version()}, Ray {versions['Ray']}, torch {probe.torch}"
    findings: list[Finding] = [("ok", f"{software}; {counted(usable_cores(), 'CPU core')}")]
    if probe.problem:
        findings.append(("PROBLEM", probe.problem))
    elif use_gpus:
        findings += _check_gpus(probe, ray_gpus)
    findings.append(("ok", f"It has {'a' if get_token() else 'no'} token for the Hugging Face Hub"))
    for file, model in files.items():
        try:
            if not file.cached():
                size = file.remote_size()
                to_download += size
                findings.append(("ok", f"{model}: its weights can be downloaded ({decimal(size)})"))
        except WeightsError as error:
            findings.append(("PROBLEM", f"model {model!r}: {error}."))
    findings += _check_disks({"HF_HOME": (Path(constants.HF_HUB_CACHE), to_download), **writes})
    return Machine(socket.gethostname(), versions | {"torch": probe.torch.partition("+")[0]}, findings)


def nearest_existing(folder: Path) -> Path:
    """Return a folder if it exists, and otherwise the place in which it would be created."""
    return next(place for place in (folder, *folder.absolute().parents) if os.path.exists(place))  # noqa: PTH110 - Path.exists may raise


def is_writable(folder: Path) -> bool:
    """Return whether a folder can be written, or created."""
    return nearest_existing(folder).is_dir() and os.access(nearest_existing(folder), os.W_OK | os.X_OK)


def _check_gpus(probe: Probe, ray_gpus: int | None) -> Iterator[Finding]:
    for name, problem in probe.gpus.items():
        yield ("PROBLEM", f"torch cannot use {name}: {problem}") if problem else ("ok", f"{name}: torch computes on it")
    if ray_gpus is not None and ray_gpus != len(probe.gpus) and not any(probe.gpus.values()):
        counts = f"Ray counts {counted(ray_gpus, 'GPU')} here, and torch finds {len(probe.gpus)}"
        advice = "Check --num-gpus and CUDA_VISIBLE_DEVICES where `ray start` is run."
        yield "PROBLEM" if ray_gpus > len(probe.gpus) else "warning", f"{counts}. {advice}"
    elif not probe.gpus:
        yield "ok", "It has no NVIDIA GPU"


def _check_disks(writes: Writes) -> Iterator[Finding]:
    """Report whether the folders can be written, and whether each file system has room for all that goes there."""
    file_systems: dict[int, list[str]] = {}
    for setting, (folder, size) in writes.items():
        if size and not is_writable(folder):
            yield "PROBLEM", f"{folder} cannot be written. Change {setting}."
        else:
            file_systems.setdefault(nearest_existing(folder).stat().st_dev, []).append(setting)
    for settings in file_systems.values():
        folders, sizes = zip(*(writes[setting] for setting in settings), strict=True)
        free, needed = shutil.disk_usage(nearest_existing(folders[0])).free, sum(sizes)
        text = f"{decimal(free)} are free for {', '.join(map(str, folders))}; about {decimal(needed)} will be written"
        advice = f"Make room, or change {' or '.join(settings)}."
        if free >= needed + _SPARE_BYTES:
            yield "ok", text
        else:
            yield "PROBLEM" if free < needed else "warning", f"Only {text}. {advice}"


def examine_cluster(
    files: Mapping[HubFile, str], writes: Writes, *, use_gpus: bool
) -> tuple[list[Machine], list[Finding]]:
    """Return the nodes that answer, with the driver's node first, and the findings about the cluster as a whole."""
    from orchestrator.execution.resources import Node, on_every_node

    def examine(node: Node, is_driver: bool) -> Machine:
        embeds = node.gpus or not use_gpus
        needed = {file: model for file, model in files.items() if is_driver or (embeds and file.is_for_workers)}
        found = examine_machine(needed, writes if is_driver else {}, use_gpus=use_gpus, ray_gpus=node.gpus)
        return found._replace(name=f"{found.name} ({node.address})")

    answers = on_every_node(examine, _NODE_SECONDS)
    machines = [answer for answer in answers.values() if isinstance(answer, Machine)]
    findings = list(check_agreement(machines))
    for node, answer in answers.items():
        if isinstance(answer, Exception):
            cause = f"{node.address} cannot run orch ({first_line(answer)})"
            findings.append(("PROBLEM", f"{cause}. Run `ray down`, then `ray up`."))
    if use_gpus and not any(node.gpus for node in answers):
        findings.append(("warning", "No node has a GPU now, so encoders would wait for one. --cpu uses the cores."))
    path, joined = Path(_LAUNCHER_FILE).expanduser(), {node.address for node in answers}
    config = yaml.safe_load(path.read_bytes()) if machines and path.is_file() else {}
    hosts = map(str, config.get("provider", {}).get("worker_ips", ()))
    absent = [host for host in hosts if _address_of(host) not in joined]
    with ThreadPoolExecutor() as pool:
        findings += pool.map(lambda host: _why_absent(host, config.get("auth", {}), machines[0].versions), absent)
    return machines, findings


def check_agreement(machines: Sequence[Machine]) -> Iterator[Finding]:
    """Report whether the nodes of a cluster have the same versions."""
    for name, version in machines[0].versions.items() if machines else ():
        listing = ", ".join(f"{machine.versions[name]} on {machine.name}" for machine in machines)
        if all(machine.versions[name] == version for machine in machines):
            yield "ok", f"Every node has {name} {version}"
        elif name == "torch":
            yield "warning", f"torch differs, so the last digits of embeddings may: {listing}"
        else:
            yield "PROBLEM", f"{name} differs: {listing}. Run `ray down`, then `ray up`."


def _address_of(host: str) -> str:
    with suppress(OSError):
        return socket.gethostbyname(host)
    return host


def _why_absent(host: str, auth: dict[str, Any], head: Mapping[str, str]) -> Finding:
    """Log in to `host` over SSH, compare its versions with those of the `head`, and return why it has not joined."""
    command = ["ssh", "-n", *(f"-o{option}" for option in _SSH_OPTIONS), "-l", str(auth.get("ssh_user"))]
    if key := auth.get("ssh_private_key"):
        command += ["-i", str(Path(key).expanduser())]
    command += ["--", host, f'~/orch/venv/bin/python -c "{_VERSIONS}"']
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=_SSH_SECONDS, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return "PROBLEM", f"{host} has not joined, and SSH to it fails: {error}"
    if done.returncode == _SSH_FAILED:
        return "PROBLEM", f"{host} has not joined, and the head cannot log in there: {done.stderr.strip()}"
    if done.returncode:
        needs = f"It needs python{head['Python']} with venv, as the head has."
        return "PROBLEM", f"{host} has not joined, as orch is not installed there yet. {needs} {_LOG}"
    python, ray = done.stdout.split()[-2:]
    if (python, ray) != (head["Python"], head["Ray"]):
        versions = f"it has Python {python} and Ray {ray}, and the head Python {head['Python']} and Ray {head['Ray']}"
        return "PROBLEM", f"{host} cannot join: {versions}. Run `ray up` again. {_LOG}"
    return "warning", f"{host} has the right versions, but has not joined yet. {_LOG}"


class SweepCheck:
    """The checks of the selected part of a sweep.

    Attributes:
        hub_files: The files on the Hugging Face Hub that it needs, each with the name of its model.
        embedding_bytes: About how much the missing vectors take, once `count_work` has run.
        result_bytes: The same for the missing results.
    """

    def __init__(self, sweep: Sweep, only: Sequence[str], cache: Cache, *, on_gpu: bool) -> None:
        self._sweep, subjects = sweep, Selection.parse(only, sweep).subjects(sweep)
        self.hub_files, self._problems = dict[HubFile, str](), list[Exception]()
        self.embedding_bytes = self.result_bytes = 0
        lookup = Lookup(cache.file_digest, cache.downloads, online=True)
        for name in dict.fromkeys(model for model, _ in subjects):
            if isinstance(spec := sweep.models[name], EncoderSpec):
                try:  # this fetches the small files that the preflight reads
                    self.hub_files |= dict.fromkeys(spec.hub_files(lookup), name)
                except WeightsError as error:
                    self._problems.append(WeightsError(f"model {name!r}: {error}. {spec.fix}"))
        self._preflight = Preflight(sweep, only, cache, on_gpu=on_gpu)
        self._preflight.check()

    def check_inputs(self) -> Iterator[Finding]:
        """Report what a sweep would refuse, and whether a sample of each dataset's images can be read."""
        preflight, subjects = self._preflight, self._preflight.subjects
        for text, problem in {str(each): each for each in self._problems + preflight.problems_of(subjects)}.items():
            if isinstance(problem, NotFetchedError):
                yield "warning", f"{text} A sweep downloads it, and so does `orch data check`."
            elif not isinstance(problem, NotDownloadedError):  # each machine asks the Hub for such weights
                yield "PROBLEM", text
        embedded = {name for model, name in subjects if isinstance(self._sweep.models[model], EncoderSpec)}
        for name in dict.fromkeys(dataset for _, dataset in subjects):
            if dataset := preflight.labels_of(name)[0]:
                is_packed = any(part.manifest.packed for part in dataset.originals())
                summary = f"{name}: {counted(len(dataset.manifest.images), 'labelled image')}"
                yield self._check_sample(dataset, summary) if name in embedded and not is_packed else ("ok", summary)
                yield from (("warning", warning) for warning in dataset.warnings)

    def count_work(self) -> Iterator[Finding]:
        """Report how many images, prompts and cells the cache lacks for each model and dataset."""
        preflight = self._preflight
        for (model, name), units in preflight.units.items():
            dataset, due = preflight.labels_of(name)[0], [unit for unit in units if not preflight.is_cached(unit)]
            if dataset is None or not due:
                continue
            labels, traits, images, prompts = dataset.labels, preflight.traits[model, name], 0, 0
            evaluations = [(unit.cell.settings, each) for unit in due for each in unit.evaluations]
            if isinstance(source := preflight.sources.get((model, name)), EncodedSource):
                images, prompts = source.count_lacking_images(due), source.count_lacking_prompts(due)
            elif isinstance(self._sweep.models[model], EncoderSpec):
                images = len(rows_read(due, labels, traits))
                prompts = sum(map(len, prompts_needed(labels, evaluations).values()))
            self.embedding_bytes += (images * (1 + len(traits.layers)) + prompts) * _VECTOR_BYTES
            self.result_bytes += len(evaluations) * (_RESULT_BYTES + _RESULT_BYTES_PER_IMAGE * len(labels.rows("test")))
            vectors = f"{counted(images, 'image')} and {counted(prompts, 'prompt')} to embed"
            yield "ok", f"{model} on {name}: {vectors}, and {counted(len(due), 'cell')} to compute"
        if unread := sorted({name for _, name in preflight.units if preflight.labels_of(name)[0] is None}):
            yield "warning", f"Without their labels, the work on {', '.join(unread)} cannot be counted"
        elif not self.result_bytes:
            yield "ok", "Every result is cached"

    def _check_sample(self, dataset: Dataset, summary: str) -> Finding:
        """Decode a sample of a dataset's images, and add the outcome to its `summary`."""
        names, flaws = dataset.manifest.images, {}
        rows = range(0, len(names), max(len(names) // _SAMPLES, 1))[:_SAMPLES]
        for row in rows:
            try:
                if image := dataset.image(row):
                    decode(image[1]())
                else:
                    flaws[names[row]] = "is missing"
            except (BadImageError, InputError, OSError) as error:
                flaws[names[row]] = str(error)
        if not flaws:
            return "ok", f"{summary}; a sample of {len(rows)} can be read"
        is_allowed = self._sweep.skips_bad_images(dataset.name) and len(flaws) < len(rows)
        text = f"{summary}; {len(flaws)} of a sample of {len(rows)} cannot be used. `orch data check` lists all:"
        return "warning" if is_allowed else "PROBLEM", text + listed(dict(list(flaws.items())[:3]))
