"""The emulator's global and shared memory, which check every access."""

import threading

import numpy as np

_NOBODY, _SEVERAL = -1, -2
_BASE = 2**40  # so that an address cut to 32 bits is out of bounds


class KernelError(RuntimeError):
    """The kernel did something whose result is undefined on a GPU."""


def _whole_warp(threads):
    return _SEVERAL - 1 - threads // 32


def _check_alignment(addresses, size):
    if (addresses % size).any():
        raise KernelError(f"misaligned access of {size} bytes")


class GlobalMemory:
    """Allocations lie apart, so that running off the end of one does not land in the next."""

    def __init__(self, capacity=2**28):
        self.capacity, self.lock = capacity, threading.RLock()
        self._bytes, self._valid = np.empty(2 * capacity, np.uint8), np.zeros(2 * capacity, bool)
        self._sizes = {}

    def free_bytes(self):
        return self.capacity - sum(self._sizes.copy().values())

    def allocate(self, size):
        with self.lock:
            if size > self.free_bytes():
                raise MemoryError("The emulated GPU is out of memory")
            start = 256
            for other, length in sorted(self._sizes.copy().items()):
                if start + size + 256 <= other:
                    break
                start = (other + length + 511) // 256 * 256
            self._sizes[start], self._valid[start : start + size], self._bytes[start : start + size] = size, True, 255
            return _BASE + start

    def free(self, address):
        start = address - _BASE
        self._valid[start : start + self._sizes[start]] = False
        del self._sizes[start]

    def _span(self, address, size):
        span = slice(address - _BASE, address - _BASE + size)
        if address < _BASE or not self._valid[span].all():
            raise KernelError("a copy is out of bounds")
        return self._bytes[span]

    def clear(self, address, size):
        self._span(address, size)[:] = 0

    def copy(self, target, source, size):
        self._span(target, size)[:] = self._span(source, size)

    def upload(self, address, source):
        assert source.flags.c_contiguous
        self._span(address, source.nbytes)[:] = source.reshape(-1).view(np.uint8)

    def download(self, target, address):
        assert target.flags.c_contiguous
        target.reshape(-1).view(np.uint8)[:] = self._span(address, target.nbytes)

    def cells(self, _, addresses, dtype, count=1):
        """All memory as `dtype`, and where the addresses are in that."""
        offsets, size = addresses - _BASE, dtype.itemsize * count
        _check_alignment(offsets, size)
        inside = (offsets >= 0) & (offsets < len(self._valid))
        if not (inside.all() and self._valid[offsets].all() and self._valid[offsets + (size - 1)].all()):
            raise KernelError("a global access is out of bounds")
        return self._bytes.view(dtype), offsets // dtype.itemsize

    def read(self, threads, addresses, dtype, count):
        cells, places = self.cells(threads, addresses, dtype, count)
        return cells[places[:, None] + np.arange(count)]

    def write(self, threads, addresses, values):
        cells, places = self.cells(threads, addresses, values.dtype, values.shape[1])
        cells[places[:, None] + np.arange(values.shape[1])] = values


class SharedMemory:
    """Each word records who touched it since the last barrier, so a race shows whatever order threads run in."""

    def __init__(self, blocks, threads, size):
        self._threads, self._size = threads, size
        self._words = np.full(blocks * size // 4, -1, np.int32)
        self._written = np.zeros(self._words.shape, bool)
        self._writer, self._reader = np.full((2, len(self._words)), _NOBODY, np.int32)

    def barrier(self, blocks):
        for record in (self._writer, self._reader):
            record.reshape(len(blocks), -1)[blocks] = _NOBODY

    def warp_barrier(self, warps):
        """From now on, the words that one of these warps has touched count as touched by all its threads."""
        for record in (self._writer, self._reader):
            touched = np.flatnonzero(record >= 0)
            touched = touched[warps[record[touched] // 32]]
            record[touched] = _whole_warp(record[touched])

    def _locate(self, threads, addresses, size):
        _check_alignment(addresses, size)
        if ((addresses < 0) | (addresses + size > self._size)).any():
            raise KernelError("a shared access is out of bounds")
        return ((threads // self._threads * self._size + addresses) // 4)[:, None] + np.arange(size // 4)

    def _check(self, record, words, threads, race):
        others = record[words]
        if ((others != _NOBODY) & (others != threads[:, None]) & (others != _whole_warp(threads)[:, None])).any():
            raise KernelError(f"race in shared memory: {race}")

    def _note_readers(self, words, threads):
        before, threads = self._reader[words], threads[:, None]
        self._reader[words] = threads
        earlier = (before != _NOBODY) & (before != threads) & (before != _whole_warp(threads))
        shared = (self._reader[words] != threads) | earlier
        self._reader[words[shared]] = _SEVERAL

    def cells(self, threads, addresses, dtype):
        """For atomics, which may meet one another but no plain access."""
        words = self._locate(threads, addresses, dtype.itemsize)
        self._check(self._reader, words, threads, "an atomic after another's read")
        self._writer[words[self._writer[words] == _SEVERAL]] = _NOBODY
        self._check(self._writer, words, threads, "an atomic after another's write")
        self._writer[words] = _SEVERAL
        return self._words.view(dtype), words[:, 0] * 4 // dtype.itemsize

    def read(self, threads, addresses, dtype, count):
        words = self._locate(threads, addresses, dtype.itemsize * count)
        self._check(self._writer, words, threads, "a read after another's write")
        if not self._written[words].all():
            raise KernelError("a read of unwritten shared memory")
        self._note_readers(words, threads)
        return self._words[words].view(dtype)

    def write(self, threads, addresses, values):
        words = self._locate(threads, addresses, values.itemsize * values.shape[1])
        self._check(self._reader, words, threads, "a write after another's read")
        self._check(self._writer, words, threads, "a write after another's write")
        self._writer[words], self._written[words], self._words[words] = threads[:, None], True, values.view(np.int32)
        self._check(self._writer, words, threads, "two writes at once")
