"""The runs of a comparison."""

import os
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
OTHERS = (
    "broadcast,reduce,allgather,reduce_scatter,alltoall,alltoallv,gather,scatter,sendrecv,"
    "allreduce_batch,barrier"
)
OVER_TCP = {
    "TUTTI_TRANSPORT": "tcp",
    "TUTTI_INTERFACE": "lo",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
    "OMPI_MCA_btl_tcp_if_include": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
}
OUT_OF_PLACE = "--out-of-place-only"
# oneCCL's best settings on one host.
ONECCL = {"CCL_ATL_TRANSPORT": "mpi", "CCL_WORKER_OFFLOAD": "0", "CCL_KVS_IFACE": "lo"}
# NCCL connects at set-up. Between threads on one GPU, connecting at a first message may hang.
CONNECTED = {"NCCL_RUNTIME_CONNECT": "0"}
# NCCL's best settings for graphs. Mixing support makes its small calls up to 2.4 times slower.
IN_GRAPHS = {"NCCL_GRAPH_MIXING_SUPPORT": "0"} | CONNECTED
# NCCL ignores this between ranks on one GPU.
WITHOUT_PEER_ACCESS = {"TUTTI_ROUTE": "pinned", "NCCL_P2P_DISABLE": "1"}
# NCCL uses sockets only between hosts, so each rank gets a host ID of its own.
AS_HOSTS = ["sh", "-c", 'NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$0" "$@"']


@dataclass
class Run:
    name: str
    ranks: int
    command: list[str]  # Takes --json FILE at its end.
    variables: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return shlex.join([*(f"{k}={v}" for k, v in self.variables.items()), *self.command])


@dataclass
class OtherMpi:
    launcher: str
    bench: str  # Built with that MPI, and with oneCCL where that is installed beside it.
    peers: list[str]


@dataclass
class Matrix:
    bench: str
    peers: list[str]  # Those that the benchmark was built with.
    ranks: list[int]
    cores: int
    gpus: int
    largest: int
    other_mpi: OtherMpi | None

    def runs(self) -> Iterator[Run]:
        for ranks in self.ranks:
            yield from self._on_host(ranks)
            if self.gpus:
                yield from self._on_gpus(ranks)
        yield from self._special_cases()
        if self.gpus:
            script = str(Path(__file__).parents[1] / "ddp.py")
            ranks = max(2, self.gpus)
            launcher = ["torchrun", "--nnodes=1", f"--nproc-per-node={ranks}"]
            backends = ["no_sync", "tutti", "nccl" if self.gpus > 1 else "gloo"]
            yield Run("ddp", ranks, [*launcher, script, "--backends", *backends])

    def _on_host(self, n: int) -> Iterator[Run]:
        every = [8 << shift for shift in range(0, 28, 3)]
        yield Run("host", n, mpirun(n) + self._bench(every, "mpi,gloo"))
        out_of_place = self._bench(every[:-1], "mpi", OUT_OF_PLACE)
        yield Run("host-out-of-place", n, mpirun(n) + out_of_place)
        if self.other_mpi:
            yield from self._with_other_mpi(self.other_mpi, n, every[:-1])
        sizes = [256 * KIB, 4 * MIB, 64 * MIB]
        registered = self._bench(sizes, "mpi,gloo", "--registered --rewrite")
        yield Run("host-registered", n, mpirun(n) + registered)
        sizes = [32, KIB, 16 * KIB, 256 * KIB, 4 * MIB, 25 * MIB, 128 * MIB]
        yield Run("tcp", n, mpirun(n) + self._bench(sizes, "mpi,gloo"), OVER_TCP)
        # A rank that is bound to one core sends with one thread, as the peers do.
        one_thread = mpirun(n, "hwthread") + self._bench(sizes[-3:], "mpi,gloo")
        if n <= self.cores:
            yield Run("tcp-one-thread", n, one_thread, OVER_TCP)
        sizes = [KIB, 128 * KIB, 16 * MIB]
        yield Run("host-others", n, mpirun(n) + self._bench(sizes, "mpi,gloo", of=OTHERS))

    # oneCCL has runs of its own, since it starts MPI in a slower, thread-safe mode.
    def _with_other_mpi(self, other: OtherMpi, n: int, sizes: list[int]) -> Iterator[Run]:
        matrix = replace(self, bench=other.bench, peers=other.peers)
        for name, peer, variables in (("other-mpi", "mpi", {}), ("oneccl", "oneccl", ONECCL)):
            for suffix, flags in (("", ""), ("-out-of-place", OUT_OF_PLACE)):
                command = [other.launcher, "-n", str(n), *matrix._bench(sizes, peer, flags)]
                if peer in other.peers:
                    yield Run(name + suffix, n, command, variables)

    def _on_gpus(self, n: int) -> Iterator[Run]:
        threads = f"--memory cuda --ranks {n}"
        sizes = [KIB, 16 * KIB, 128 * KIB, MIB, 4 * MIB, 25 * MIB, 256 * MIB]
        peers = "nccl,nccl-registered,ordinary" + ("" if self.gpus > 1 else ",copy")
        registered = f"{threads} --registered"
        yield Run("threads", n, self._bench(sizes, peers, registered))
        yield Run("graphs", n, self._bench(sizes, peers, f"{registered} --graph"), IN_GRAPHS)
        pinned = self._bench(sizes[:-1], "nccl" if n <= self.gpus else "", f"{threads} --graph")
        yield Run("pinned", n, pinned, IN_GRAPHS | WITHOUT_PEER_ACCESS)
        few = f"{threads} --max-blocks {min(16, 128 // n)}"
        yield Run("few-blocks", n, self._bench(sizes[-3:], "nccl", few))
        if n <= self.gpus:
            yield Run("processes", n, mpirun(n) + self._bench(sizes, "nccl", "--memory cuda"))
        some = [KIB, 128 * KIB, 16 * MIB]
        yield Run("gpu-others", n, self._bench(some, "nccl", threads, of=OTHERS), CONNECTED)

        route = self._bench(sizes[:-1], "nccl", threads)
        yield Run("nccl-route", n, route, CONNECTED | {"TUTTI_ROUTE": "nccl"})
        for name, graph in (("staged-threads", ""), ("staged-graphs", " --graph")):
            yield Run(name, n, self._bench(some, "", threads + graph), {"TUTTI_ROUTE": "staged"})
        types = f"{threads} -d bf16,f32"
        yield Run("aligned", n, self._bench([25 * MIB], "", types))
        yield Run("misaligned", n, self._bench([25 * MIB], "", f"{types} --misaligned"))
        yield from self._for_models(n)

        one_gpu = {"CUDA_VISIBLE_DEVICES": os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        sizes = [MIB, 25 * MIB, 256 * MIB]
        flags = "--memory cuda --registered"
        shared = self._bench(sizes, "mpi,gloo,nccl,copy,ordinary", flags)
        yield Run("shared-gpu", n, mpirun(n) + shared, one_gpu)
        replayed = self._bench(sizes, "ordinary", f"{flags} --graph")
        yield Run("shared-gpu-graphs", n, mpirun(n) + replayed, one_gpu)
        if n == self.ranks[0]:
            between = self._bench(sizes, "mpi,nccl", f"{flags} --kernel-between")
            yield Run("kernel-between", n, mpirun(n) + between, one_gpu)
        staged = AS_HOSTS + self._bench([25 * MIB, 128 * MIB], "gloo,nccl", "--memory cuda")
        yield Run("staged", n, mpirun(n) + staged, OVER_TCP | {"TUTTI_ROUTE": "staged"})
        flags = f"--memory cuda --ranks 1 --buffers {n} -d f8e4m3,f8e5m2,f16,bf16,f32,f64"
        yield Run("buffers", n, self._bench([256 * MIB], "copy", flags), one_gpu)

    def _for_models(self, n: int) -> Iterator[Run]:
        threads = f"--memory cuda --ranks {n} -d bf16"
        for length in (4096, 8192):
            sizes = [2 * length * rows for rows in (1, 8, 64, 256)]
            flags = f"{threads} --graph --row-length {length}"
            norm = self._bench(sizes, "nccl,plain", flags, of="allreduce_rms_norm")
            yield Run(f"norm-{length}", n, norm, IN_GRAPHS)
        tokens = [128 * 7168 * 2]
        dynamic = self._bench(tokens, "nccl", f"{threads} --skewed", of="alltoallv_dynamic")
        if n <= max(2, self.gpus):  # Among more threads on one GPU, NCCL's sends may hang.
            yield Run("dynamic", n, dynamic, CONNECTED)
        int8 = self._bench([25 * MIB], "plain", f"{threads} --compression int8")
        yield Run("int8", n, int8, WITHOUT_PEER_ACCESS)

    def _special_cases(self) -> Iterator[Run]:
        n = self.ranks[-1]
        sizes = [KIB, MIB, 25 * MIB]
        yield Run("host-single", n, mpirun(n) + self._bench([8, KIB], "mpi", "--one-by-one"))
        yield Run("host-bound", n, mpirun(n, None) + self._bench(sizes, "mpi"))
        yield Run("host-bf16", n, mpirun(n) + self._bench(sizes, "", "-d f32,bf16"))
        oversubscribed = 2 * self.cores
        command = mpirun(oversubscribed) + self._bench([KIB, MIB], "mpi")
        yield Run("host-crowded", oversubscribed, command)
        # Sizes close enough together to show a cliff where the algorithm changes.
        dense = [4 * int(25 * 1.5**step) for step in range(30)]
        yield Run("host-odd", 5, mpirun(5) + self._bench(dense, "mpi"))
        if not self.gpus:
            return
        yield Run("gpu-odd", 5, self._bench(dense, "nccl", "--memory cuda --ranks 5"))
        threads = f"--memory cuda --ranks {n}"
        yield Run("gpu-single", n, self._bench([KIB, MIB], "nccl", f"{threads} --one-by-one"))
        yield Run("gpu-bf16", n, self._bench(sizes, "nccl", f"{threads} -d bf16"))
        n = max(2, self.gpus)
        flags = f"--memory cuda --ranks {n} --beside-matmul"
        yield Run("matmul", n, self._bench([25 * MIB, 256 * MIB], "nccl", flags))

    def _bench(
        self, sizes: list[int], peers: str, flags: str = "", of: str = "allreduce"
    ) -> list[str]:
        kept = [size for size in sizes if size <= self.largest] or [self.largest]
        placement = [] if OUT_OF_PLACE in flags else ["--in-place-only"]
        command = [self.bench, of, *placement, "--batches", "3", *flags.split()]
        command += ["--sizes", ",".join(map(str, kept))]
        known = [*self.peers, "copy", "ordinary", "plain"]
        present = [peer for peer in peers.split(",") if peer in known]
        return command + ["--compare", ",".join(present)] if present else command


def mpirun(ranks: int, bind_to: str | None = "none") -> list[str]:
    binding = ["--bind-to", bind_to] if bind_to else []
    return ["mpirun", "--allow-run-as-root", "--oversubscribe", *binding, "-np", str(ranks)]
