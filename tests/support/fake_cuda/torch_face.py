"""CUDA tensors for any build of torch.

`torch.cuda.device` and `torch.cuda.stream` are torch's own. Only the calls into C++ under them
are replaced, by what c10 does for CUDA 12.
"""

import contextlib

import torch

from tests.support.fake_cuda import runtime

VIEWS = {"__get__", "__getitem__", "detach", "is_contiguous", "view"}  # which launch nothing


class Torch:
    def __init__(self, gpus, monkeypatch):
        self.gpus = gpus
        self._classes = [_tensor_class(self, index) for index in range(runtime.DEVICES)]
        replacements = {
            "Stream": self._new_stream,
            "current_device": self._current_device,
            "current_stream": self._current_stream,
            "set_device": self._set_device,
            "set_stream": self._set_stream,
            "_get_device_index": self._index,
            "_exchange_device": self._exchange_device,
            "_maybe_exchange_device": self._maybe_exchange_device,
        }
        for name, replacement in replacements.items():
            monkeypatch.setattr(torch.cuda, name, replacement)

    def empty(self, shape, dtype, index):
        with self.guard(index):
            memory = torch.empty(shape, dtype=dtype)
        memory.reshape(-1).view(torch.uint8).fill_(0xFF if dtype != torch.bool else 0)
        return memory.as_subclass(self._classes[index])

    @contextlib.contextmanager
    def guard(self, index):
        """Each operation runs on its tensor's device, and on that device's current stream."""
        with torch.cuda.device(index):
            self.gpus.call()
            yield self._current_stream(index).inner

    def _index(self, device, optional=False):
        return self._current_device() if device is None else getattr(device, "index", device)

    def _current_device(self):
        owed = getattr(self.gpus.thread, "owed_device", None)
        return self.gpus.thread.device if owed is None else owed

    def _set_device(self, device):
        self.gpus.thread.owed_device = None
        self.gpus.set_device(self._index(device))

    def _exchange_device(self, index):
        previous = self._current_device()
        self._set_device(index)
        return previous

    def _maybe_exchange_device(self, index):
        """A device with no context is only noted, to be selected when it is first used."""
        previous = self._current_device()
        if index in self.gpus.contexts:
            self._set_device(index)
        else:
            self.gpus.thread.owed_device = index
        return previous

    def _new_stream(self, device):
        with self.guard(index := self._index(device)):
            return Stream(self, runtime.Stream(self.gpus, index))

    def _current_stream(self, device=None):
        return Stream(self, self.gpus.current_stream("torch", self._index(device)))

    def _set_stream(self, stream):
        if stream.device.index != self._current_device():
            self._set_device(stream.device)
        self.gpus.thread.streams["torch", stream.device.index] = stream.inner


class Stream:
    def __init__(self, face, inner):
        self._face, self.inner = face, inner
        self.device = torch.device("cuda", inner.device_id)

    def wait_stream(self, other):
        with self._face.guard(other.device.index):
            event = other.inner.record()
        with self._face.guard(self.device.index):
            self.inner.wait_event(event)

    def synchronize(self):
        with self._face.guard(self.device.index):
            self.inner.synchronize()


def _tensor_class(face, index):
    def launch(kernel, source, shape, dtype):
        result = face.empty(shape, dtype, index).as_subclass(torch.Tensor)
        with face.guard(index) as stream:
            stream.launch(lambda: result.copy_(kernel(source)))
        return result.as_subclass(CudaTensor)

    def copy(to, source):
        to_host, from_host = (not isinstance(each, CudaTensor) for each in (to, source))
        target, source = to.as_subclass(torch.Tensor), source.as_subclass(torch.Tensor)
        with face.guard(index) as stream:
            if from_host and not target.is_contiguous():
                # The upload, which is waited for, fills a temporary. A kernel spreads that out.
                stream.synchronize()
                temporary = source.clone()
                stream.launch(lambda: target.copy_(temporary))
            else:
                stream.launch(lambda: target.copy_(source))
                if to_host or from_host:
                    stream.synchronize()
        return to

    class CudaTensor(torch.Tensor):
        is_cuda, device = True, torch.device("cuda", index)

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            name = function.__name__
            with torch._C.DisableTorchFunctionSubclass():
                plain = args[0].as_subclass(torch.Tensor)
                if name == "copy_":
                    return copy(*args)
                if name == "isfinite":
                    return launch(function, plain, plain.shape, torch.bool)
                if name == "all":
                    return launch(function, plain, (), torch.bool)
                if name == "__bool__":
                    return bool(copy(torch.empty_like(plain), args[0]))
                if name not in VIEWS and not (name == "reshape" and plain.is_contiguous()):
                    raise NotImplementedError(f"the GPU's test double has no Tensor.{name}")
                result = function(plain, *args[1:], **kwargs or {})
                return result.as_subclass(cls) if torch.is_tensor(result) else result

    return CudaTensor
