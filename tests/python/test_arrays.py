"""Which objects count as arrays and streams, and how the others are refused."""

import array as builtin_array
import ctypes
import sys

import ml_dtypes
import numpy as np
import pytest
import tutti
from ranks import all_data, data, fails, on_threads, refused, same


class OnlyDLPack:
    """Hides NumPy's buffer protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


class MutableOldDLPack(OldDLPack):
    def __setitem__(self, index, value):
        self.array[index] = value


class CopyingDLPack(OnlyDLPack):
    def __dlpack__(self, **keywords):
        return self.array.__dlpack__(**keywords, copy=True)


class Elsewhere:
    """Claims to be on a device, notes what it is asked, and has nothing to give."""

    def __init__(self, device_type):
        self.device_type = device_type

    def __dlpack_device__(self):
        return self.device_type, 0

    def __dlpack__(self, **keywords):
        self.keywords = keywords
        raise BufferError("only pretending")


def read_only(array):
    array.flags.writeable = False
    return array


def test_all_kinds_of_array_agree_with_each_other(tmp_path):
    def body(comm):
        kinds = [
            lambda values: values,
            lambda values: values.reshape(2, 1, 3)[:, ::-1],
            lambda values: values.reshape(1, 6).T,
            lambda values: values.view(np.recarray),
            memoryview,
            lambda values: (ctypes.c_int32 * 6).from_buffer(values),
            lambda values: (ctypes.c_int32 * 3 * 2).from_buffer(values),
            OnlyDLPack,
            lambda values: OnlyDLPack(values.reshape(2, 1, 3)[:, ::-1]),
            MutableOldDLPack,
        ]
        for call in range(len(kinds)):
            values = data(comm.rank, 7, call, np.int32)[1:]
            comm.allreduce(kinds[(call + comm.rank) % len(kinds)](values))
            same(values, all_data(3, 7, call, np.int32).sum(0, np.int32)[1:])

        numbers = builtin_array.array("d", [comm.rank, 0.5])
        comm.allreduce(numbers)
        assert numbers.tolist() == [3, 1.5]
        text = bytearray(6)
        comm.allgather(b"<%d" % comm.rank, text)
        assert text == b"<0<1<2"
        total = np.zeros((), np.float64)
        comm.allreduce(np.float64(comm.rank + 1), total)
        assert total == 6
        mapped = np.memmap(tmp_path / str(comm.rank), np.int64, "w+", shape=2)
        mapped[:] = comm.rank
        comm.allreduce(mapped, op="max")
        assert mapped.tolist() == [2, 2]

    on_threads(3, body)


def test_numpy_dlpack_and_the_buffer_protocol_name_the_same_types():
    def body(comm):
        for dtype in "? i1 u1 i2 u2 i4 u4 i8 u8 f2 f4 f8 c8 c16".split():
            values = data(comm.rank, 5, dtype=dtype)
            comm.allreduce([np.asarray, OnlyDLPack, memoryview][comm.rank](values))
            same(values, all_data(3, 5, dtype=dtype).sum(0, dtype))

    on_threads(3, body)


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, memoryview])
def test_strided_arrays_are_refused(alone, wrap):
    matrix = data(0, 12).reshape(3, 4)
    for view in (matrix.T, matrix[:, :2], matrix[::-1], np.broadcast_to(matrix[0], (3, 4))):
        with refused("^array is strided or transposed"):
            alone.allreduce(wrap(view), np.empty(view.size, np.float32))
    with refused("^out is strided"):
        alone.allreduce(matrix[0, :3], wrap(matrix[:, 3]))
    alone.allreduce(wrap(matrix[:0, ::2]))
    same(matrix, data(0, 12))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (read_only, "read-only"),
        (lambda values: memoryview(values).toreadonly(), "read-only"),
        (lambda values: OnlyDLPack(read_only(values)), "read-only"),
        (OldDLPack, "read-only"),
        (CopyingDLPack, "shared only as a copy"),
    ],
)
def test_what_cannot_be_written_is_only_an_input(alone, make, words):
    given, out = make(data(0, 5)), np.zeros(5, np.float32)
    alone.allreduce(given, out)
    same(out, data(0, 5))
    for name, call in [
        ("array", lambda: alone.allreduce(given)),
        ("out", lambda: alone.allgather(out, given)),
        ("out", lambda: alone.recv(given, 0)),
        (r"receives\[0\]", lambda: alone.exchange([(out, 0)], [(given, 0)])),
        (r"arrays\[1\]", lambda: alone.allreduce_batch([out, given])),
        ("array", lambda: alone.register_memory(given)),
    ]:
        with refused(f"^{name} is {words}, but the call writes to it"):
            call()


def test_other_unusable_arrays_are_refused(alone):
    misaligned = np.zeros(17, np.uint8)[1:].view(np.float32)
    released = memoryview(bytearray(4))
    released.release()
    for array, words in [
        (misaligned, "not aligned for float32"),
        (OnlyDLPack(misaligned), "not aligned for f32"),
        (np.zeros(3, np.dtype("f4").newbyteorder()), "byte-swapped"),
        (np.zeros(3, np.dtype("c8").newbyteorder()), "byte-swapped"),
        (np.zeros(3, np.dtype("M8[s]").newbyteorder()), "byte-swapped"),
        (memoryview(np.zeros(3, np.dtype("i2").newbyteorder())), "byte-swapped"),
        (memoryview(np.zeros(3, "i4,O")), "Python objects"),
        (np.zeros(3, object), "Python objects"),
        (np.zeros(3, "i4,O"), "Python objects"),
        (np.zeros(3, "M8[s],O"), "Python objects"),
        (np.array(["a"], np.dtypes.StringDType()), "Python objects"),
        ((ctypes.py_object * 2)(), "Python objects"),
        (np.ma.masked_less(data(0, 3), 2), "masked array"),
        (released, "released memoryview"),
        ([1.0, 2.0], "must be an array with DLPack or the buffer protocol, not list"),
        (3.0, "not float"),
    ]:
        with refused(f"^array .*{words}"):
            alone.broadcast(array, 0)
    alone.broadcast(memoryview(np.zeros(3, [("Odd", "i4")])), 0)
    with fails("unsupported", "DLPack's type 10"):
        alone.broadcast(Elsewhere(10), 0)


def test_types_that_do_not_suit_the_call_are_refused(alone):
    for dtype in ("S4", "i4,i4", "m8[s]", np.longdouble, ml_dtypes.float8_e5m2fnuz):
        with refused("can move but not reduce") as caught:
            alone.allreduce(np.zeros(3, dtype))
        assert str(np.dtype(dtype)) in str(caught.value)
    for op in ("product", "min", "max"):
        with refused(f"op is {op}, but array is of complex64, which has only sum and avg"):
            alone.allreduce(np.zeros(3, np.complex64), op=op)
    with refused("one type, but are of complex64 and float32"):
        alone.allgather(np.zeros(3, np.complex64), np.zeros(6, np.float32))
    with refused(r"one type, but are of datetime64\[s\] and datetime64\[ms\]"):
        alone.allgather(np.zeros(3, "M8[s]"), np.zeros(3, "M8[ms]"))
    with refused("one type, but are of float16 and bfloat16"):
        alone.allreduce_batch([np.zeros(3, np.float16), np.zeros(3, ml_dtypes.bfloat16)])


def test_no_reference_is_left_behind(alone):
    values = data(0, 8)
    strided = values[::2]
    objects = [values, strided, OnlyDLPack(values), OnlyDLPack(strided), MutableOldDLPack(values)]
    before = [sys.getrefcount(one) for one in objects]
    for index in range(len(objects)):
        for async_op in (False, True):
            try:
                alone.allreduce(objects[index], async_op=async_op).wait()
            except tutti.Error as error:
                assert index in (1, 3), error
    assert [sys.getrefcount(one) for one in objects] == before


def test_an_interrupt_within_an_array_is_not_turned_into_a_refusal(alone):
    class Interrupted(OnlyDLPack):
        def __dlpack__(self, **keywords):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        alone.allreduce(Interrupted(data(0, 3)))


def stream_with(**members):
    return type("Stream", (), members)()


@pytest.mark.parametrize("device_type", [2, 13])
def test_the_producer_of_a_gpu_array_is_told_the_stream(alone, device_type):
    array = Elsewhere(device_type)
    with pytest.raises(tutti.Error) as caught:
        alone.allreduce(array)
    if caught.value.code == "unsupported":
        assert "array is on a GPU, but tutti was built without CUDA" in str(caught.value)
        pytest.skip("this build has no CUDA")
    for stream, told in [
        (None, 1),
        (0, 1),
        (2, 2),
        (0x7F0012345678, 0x7F0012345678),
        (np.uint64(48), 48),
        (stream_with(__cuda_stream__=lambda _: (0, 64), ptr=1), 64),
        (stream_with(__cuda_stream__=(0, 80)), 80),
        (stream_with(cuda_stream=96), 96),
        (stream_with(ptr=112), 112),
    ]:
        with refused("would not share its memory: BufferError: only pretending"):
            alone.allreduce(array, stream=stream)
        assert array.keywords["stream"] == told
    with refused("only pretending"):
        alone.allreduce_multi([array], streams=[128], stream=144)
    assert array.keywords["stream"] == 128


def test_a_pinned_array_is_told_no_stream(alone):
    array = Elsewhere(3)
    with refused("only pretending"):
        alone.allreduce(array)
    assert "stream" not in array.keywords


def test_bad_streams_are_refused(alone):
    for stream, words in [
        (-1, "stream is out of range"),
        (True, "stream must be an integer, or have __cuda_stream__"),
        ("0", "not str"),
        (stream_with(__cuda_stream__=lambda _: (1, 64)), r"must give \(0, handle\)"),
        (stream_with(ptr=None), "stream must be an integer, not None"),
        (0, "a stream is given, but the buffers are in host memory"),
    ]:
        with refused(words):
            alone.allreduce(data(0, 3), stream=stream)
