"""A pretend CUDA device, so that the GPU's code paths run on a machine without one.

Its tensors are ordinary CPU tensors whose storage is noted as being on the device. They report `cuda:0`, may not meet
CPU tensors or NumPy, and count against a memory limit. So it finds misplaced tensors and provokes a lack of memory. It
says nothing about speed, about races between streams, or about the rounding of real kernels.
"""

import contextlib
import json
import os
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}  # their indices may stay on the CPU
_MIXING = {"copy_", "_has_compatible_shallow_copy_type"}  # these take tensors of both devices
_WAITING = {"item", "_local_scalar_dense", "is_nonzero", "nonzero", "bincount", "_unique2", "equal"}


class PretendGpu:
    """The device's state: the bytes `used` and their `peak`, and how often the program `waits` for it."""

    def __init__(self, memory=16 << 30, capability=(8, 6)):
        self.memory, self.capability = memory, tuple(capability)
        self.used = self.peak = self.waits = 0
        self._sizes, self._thread, self._lock = {}, threading.local(), threading.RLock()

    def holds(self, value):
        return isinstance(value, torch.Tensor) and _storage(value)._cdata in self._sizes

    def take(self, value):
        """Note that the tensors in `value` lie on the device."""
        if self.capability < (7, 5):
            raise torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device")
        for tensor in _tensors(value):
            with self._lock:
                if (key := (storage := _storage(tensor))._cdata) in self._sizes:
                    continue
                if self.used + storage.nbytes() > self.memory:
                    raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {storage.nbytes()} bytes")
                self._sizes[key] = storage.nbytes()
                self.used += storage.nbytes()
                self.peak = max(self.peak, self.used)
                weakref.finalize(storage, self._free, key)
        return value

    def _free(self, key):
        with self._lock:
            self.used -= self._sizes.pop(key)

    @contextlib.contextmanager
    def crossing(self):
        """Lift the rules while this thread copies between the devices."""
        before, self._thread.crossing = self.is_crossing, True
        try:
            yield
        finally:
            self._thread.crossing = before

    @property
    def is_crossing(self):
        return getattr(self._thread, "crossing", False)

    def enter_thread(self):
        """Apply the rules for the rest of this thread's life. torch keeps such modes for each thread."""
        if not getattr(self._thread, "entered", False):
            self._thread.entered = True
            _Placing(self).__enter__()
            _Checking(self).__enter__()

    def replacements(self):
        """Return what stands in for each part of `torch.cuda` that the product calls."""
        major, minor = self.capability
        card = SimpleNamespace(name="Pretend GPU", major=major, minor=minor, total_memory=self.memory)
        constants = {
            "_lazy_init": None,
            "is_available": True,
            "is_bf16_supported": True,
            "is_current_stream_capturing": False,
            "device_count": 1,
            "current_device": 0,
            "get_device_properties": card,
            "get_device_name": card.name,
            "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
            "synchronize": None,
            "empty_cache": None,
        }
        return {name: lambda *_, value=value: value for name, value in constants.items()} | {
            "max_memory_allocated": lambda *_: self.peak,
            "reset_peak_memory_stats": lambda *_: setattr(self, "peak", self.used),
        }


class _Placing(TorchFunctionMode):
    """Handles the calls that name a device, before torch would look for a real one."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        gpu, name, keywords = self.gpu, getattr(function, "__name__", ""), dict(keywords or {})
        keywords.pop("pin_memory", None)
        starts_on_gpu = bool(arguments) and gpu.holds(arguments[0])
        if name in ("device", "_parse_to"):
            return function(*arguments, **keywords)
        if starts_on_gpu and name == "__get__" and function.__self__.__name__ in ("device", "is_cuda"):
            return CUDA if function.__self__.__name__ == "device" else True
        if starts_on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if starts_on_gpu and name in ("new_tensor", "__deepcopy__"):
            with gpu.crossing():
                return gpu.take(function(*arguments, **keywords))

        named = [_device_in(value) for value in (*(arguments if name == "to" else ()), keywords.get("device"))]
        target = "cpu" if name in ("cpu", "tolist") else next(filter(None, named), None)
        if target is None or (target != "cuda" and not starts_on_gpu):
            return function(*arguments, **keywords)
        arguments = [CPU if name == "to" and _device_in(value) else value for value in arguments]
        keywords |= {"device": CPU} if "device" in keywords else {}
        with gpu.crossing():
            result = function(*arguments, **keywords)
            source = arguments[0] if arguments else None
            shares = isinstance(source, torch.Tensor) and isinstance(result, torch.Tensor)
            if shares and _storage(result)._cdata == _storage(source)._cdata and starts_on_gpu != (target == "cuda"):
                result = result.clone()
        if target == "cuda":
            return gpu.take(result)
        gpu.waits += 1
        return result


class _Checking(TorchDispatchMode):
    """Refuses an operation on tensors of both devices, and puts the results of the GPU's tensors on the GPU."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        gpu, name, keywords = self.gpu, operation.overloadpacket.__name__, keywords or {}
        inputs = _tensors((arguments, keywords))
        if gpu.is_crossing or name in _MIXING or not any(map(gpu.holds, inputs)):
            return operation(*arguments, **keywords)
        if name in _INDEXING and gpu.holds(arguments[0]):
            inputs = _tensors((arguments[0], arguments[2:]))
            gpu.waits += any(index.dtype == torch.bool for index in _tensors(arguments[1]))
        if any(tensor.dim() and not gpu.holds(tensor) for tensor in inputs):
            raise RuntimeError(f"Expected all tensors to be on the same device, but {operation} got cuda:0 and cpu")
        gpu.waits += name in _WAITING
        return gpu.take(operation(*arguments, **keywords))


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _device_in(value):
    return torch.device(value).type if isinstance(value, str | torch.device) else None


@contextlib.contextmanager
def pretend_gpu(**settings):
    """Give this thread, and every thread that is started meanwhile, a pretend GPU."""
    gpu, run = PretendGpu(**settings), threading.Thread.run

    def run_with_gpu(thread):
        with _Placing(gpu), _Checking(gpu):
            run(thread)

    with pytest.MonkeyPatch.context() as patch, _Placing(gpu), _Checking(gpu):
        for name, replacement in gpu.replacements().items():
            patch.setattr(torch.cuda, name, replacement)
        patch.setattr(threading.Thread, "run", run_with_gpu)
        yield gpu


def set_up_worker():
    """Give a Ray worker the pretend GPU that `$PRETEND_GPU` describes, if Ray assigns it a GPU."""
    from tasks.hardware import devices

    gpu, claimed = PretendGpu(**json.loads(os.environ["PRETEND_GPU"])), threading.Event()
    try_gpu, use_threads = devices.gpu_problem, devices.use_threads

    def gpu_problem():
        for name, replacement in gpu.replacements().items():
            setattr(torch.cuda, name, replacement)
        claimed.set()
        gpu.enter_thread()
        return try_gpu()

    def use_threads_and_gpu(count):  # every thread of a worker starts its work with this call
        use_threads(count)
        if claimed.is_set():
            gpu.enter_thread()

    devices.gpu_problem, devices.use_threads = gpu_problem, use_threads_and_gpu
