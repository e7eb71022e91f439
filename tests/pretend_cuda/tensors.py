"""A tensor "on the GPU" wraps one on the CPU. Every operator passes through `dispatch`, which applies CUDA's rules."""

import contextlib
import functools
import types
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
state = types.SimpleNamespace(generator=torch.Generator(), warns_of_waits=False, memory_fraction=1.0, launched=None)
"""`launched`, if it is a Counter, counts the device's operations."""

INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
SIZED_BY_VALUES = {aten.nonzero, aten.masked_select, aten._unique2, aten.unique_consecutive, aten.bincount}
WITHOUT_A_KERNEL = {aten._unsafe_view, aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward}
SOFTMAX = {aten._softmax, aten._log_softmax}
SOFTMAX_BACKWARD = {aten._softmax_backward_data, aten._log_softmax_backward_data}


class GpuTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, device=GPU, **layout)
        torch._C._set_conj(tensor, values.is_conj())
        torch._C._set_neg(tensor, values.is_neg())
        tensor.held = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operator, _, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})

    def __tensor_flatten__(self):
        return ["held"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return GpuTensor(inner["held"])

    @property
    def data(self):
        return torch._C.TensorBase.data.__get__(self)

    @data.setter
    def data(self, other):
        torch._C.TensorBase.data.__set__(self, other)
        self.held = other.held

    def data_ptr(self):
        return self.held.data_ptr()

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, force=False):
        if not force:
            raise TypeError("a tensor on cuda:0 cannot become a NumPy array: call .cpu() first")
        return self.detach().cpu().numpy()

    def __repr__(self):
        return f"GpuTensor({self.held})"


class EveryOperator(TorchDispatchMode):
    """Also sees those that have no tensor on the GPU yet, such as `torch.ones(1, device="cuda")`."""

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        return dispatch(operator, args, kwargs or {})


def as_one_kernel(function):
    """For what CUDA has as one kernel, and is computed here from several operations."""

    @functools.wraps(function)
    def call(tensor, *arguments, **keywords):
        if state.launched is None or not tensor.is_cuda:
            return function(tensor, *arguments, **keywords)
        counts, state.launched = state.launched, None
        try:
            return function(tensor, *arguments, **keywords)
        finally:
            counts[function.__name__] += 1
            state.launched = counts

    return call


def on_gpu(value):
    return isinstance(value, GpuTensor)


def tensors_in(values):
    """An operator's arguments nest one level deep. torch's pytrees would take most of these tests' time."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif type(value) in (list, tuple):
            tensors += [each for each in value if isinstance(each, torch.Tensor)]
    return tensors


def each_tensor(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    return type(value)([each_tensor(function, each) for each in value]) if type(value) in (list, tuple) else value


def on_host(tensor):
    return tensor.held if on_gpu(tensor) else tensor


@functools.cache
def traits(operator):
    """Whether it draws random numbers, changes a tensor's values, and changes a tensor's layout."""
    tags = operator.tags
    return torch.Tag.nondeterministic_seeded in tags, operator._schema.is_mutable, torch.Tag.inplace_view in tags


def dispatch(operator, args, kwargs):
    kind, tensors = operator.overloadpacket, tensors_in((*args, *kwargs.values()))
    if kwargs.get("pin_memory"):
        kwargs = kwargs | {"pin_memory": False}
    from_gpu = to_gpu = any(map(on_gpu, tensors))
    if kind is aten.copy_:
        from_gpu, to_gpu = on_gpu(args[1]), on_gpu(args[0])
    elif kwargs.get("device") is not None:
        to_gpu = torch.device(kwargs["device"]).type == "cuda"
        kwargs = kwargs | {"device": torch.device("cpu")} if to_gpu else kwargs
    if not from_gpu and not to_gpu:
        return operator(*args, **kwargs)

    if from_gpu:
        require_one_device(operator, args, tensors)
    if state.launched is not None and not operator.is_view and kind not in WITHOUT_A_KERNEL:
        state.launched[kind.__name__] += 1
    if kwargs.get("generator") is not None:
        raise RuntimeError(f"{operator}: a generator of the CPU cannot fill a tensor on cuda:0")
    if state.warns_of_waits and waits(kind, args, kwargs, from_gpu, to_gpu):
        warnings.warn(f"called a synchronizing CUDA operation ({operator})", stacklevel=1)

    draws, is_mutable, changes_layout = traits(operator)
    plain_kwargs = {name: each_tensor(on_host, value) for name, value in kwargs.items()}
    with gpu_generator() if draws else contextlib.nullcontext():
        result = compute(operator, each_tensor(on_host, args), plain_kwargs)
    if not to_gpu:
        return result
    changed = {id(t.held): t for t in tensors if on_gpu(t)} if is_mutable else {}
    result = each_tensor(lambda t: changed[id(t)] if id(t) in changed else GpuTensor(t), result)
    if changes_layout:
        return return_and_correct_aliasing(operator, args, kwargs, result)
    return result


def require_one_device(operator, args, tensors):
    """Scalars and indices may stay on the CPU."""
    kind = operator.overloadpacket
    if kind in (aten.copy_, aten._has_compatible_shallow_copy_type):
        return
    indices = {id(index) for index in args[1]} if kind in INDEXING and on_gpu(args[0]) else ()
    if any(not on_gpu(tensor) and tensor.ndim and id(tensor) not in indices for tensor in tensors):
        raise RuntimeError(f"{operator}: expected all tensors to be on the same device, but found cuda:0 and cpu")


def waits(kind, args, kwargs, from_gpu, to_gpu):
    """Whether the host must wait until the device has done all that is queued."""
    if kind is aten._to_copy:
        return from_gpu != to_gpu and not (to_gpu and kwargs.get("non_blocking"))
    if kind is aten.copy_:
        is_queued = to_gpu and (any(args[2:]) or not args[1].ndim)
        return from_gpu != to_gpu and not is_queued
    if kind in INDEXING:
        return any(index is not None and (not on_gpu(index) or index.dtype == torch.bool) for index in args[1])
    if kind is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return kind in SIZED_BY_VALUES or kind in (aten._local_scalar_dense, aten.equal)


def compute(operator, args, kwargs):
    """On the CPU, whose softmax cannot change the type on its way, and whose 16-bit products may be very slow."""
    if operator.overloadpacket in PRODUCTS and (dtype := args[0].dtype).itemsize == 2 and "out" not in kwargs:
        assert all(tensor.dtype == dtype for tensor in args if isinstance(tensor, torch.Tensor))
        widened = operator(*each_tensor(torch.Tensor.float, args), **kwargs)
        return each_tensor(lambda tensor: tensor.to(dtype), widened)
    if operator.overloadpacket in SOFTMAX and args[2]:
        return operator(args[0].float(), args[1], False)
    if operator.overloadpacket in SOFTMAX_BACKWARD:
        return operator(*args[:3], args[0].dtype).to(args[3])
    return operator(*args, **kwargs)


@contextlib.contextmanager
def gpu_generator():
    """Draws on the device leave the CPU's generator alone, so code that restores only that one goes wrong."""
    of_cpu = torch.get_rng_state()
    torch.set_rng_state(state.generator.get_state())
    try:
        yield
    finally:
        state.generator.set_state(torch.get_rng_state())
        torch.set_rng_state(of_cpu)
