"""The workers of a job, and what they do together."""

import contextlib
import datetime
import itertools
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bronx_gnn.distributed.devices import choose_device
from bronx_gnn.distributed.ranks import local_workers
from bronx_gnn.distributed.sums import sum_over
from bronx_gnn.distributed.watchdog import Watchdog, require_launcher
from bronx_gnn.errors import BadInput, JobFailed, Outage, PeerLost

T = TypeVar("T")

EXCHANGE_TIMEOUT = datetime.timedelta(minutes=30)
"""For one that hangs between living workers. NCCL's own 10 minutes could end a wait for a slow download."""

_PATIENCE = datetime.timedelta(days=7)
_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Read error|Write error|Timed out|Broken pipe")
_NCCL_LOST_PEER = re.compile(r"ncclRemoteError|Connection closed by remote|remote process exited")
_jobs = itertools.count()


@dataclass(frozen=True)
class World:
    """Every method is a collective call unless it says otherwise. A world of one needs no process group."""

    rank: int = 0
    size: int = 1
    device: torch.device = torch.device("cpu")  # noqa: RUF009 (a device is immutable)
    on_peer_loss: list[Callable[[], None]] = field(default_factory=list)
    """Called if a peer falls silent. The process then ends without unwinding, since it is stuck in a call to it."""
    is_leaving: threading.Event = field(default_factory=threading.Event)
    """Set on the way out of a failure, so that the loss of the others does not cut the tidying short."""
    group: dist.ProcessGroup | None = None
    """Where it is not the default one."""

    @property
    def leads(self) -> bool:
        """Whether this worker is the one that prints, tracks and writes."""
        return self.rank == 0

    def sum(self, local: Tensor) -> Tensor:
        """Sum over workers, on `local`'s device."""
        if self.size == 1:
            return local
        return sum_over(self.group, local.to(self.device)).to(local.device)

    def count(self, chosen: Tensor) -> int:
        """Count the true entries, over all workers."""
        return int(self.sum(torch.tensor([int(chosen.sum())])))

    def gather(self, local: T) -> list[T]:
        """Give every worker's value, on every worker."""
        values = [local] * self.size
        if self.size > 1:
            dist.all_gather_object(values, local, self.group)
        return values

    def from_leader(self, make: Callable[[], T]) -> T:
        """Call `make` on the leader and share its result, so that only the leader needs to see the run folder."""
        box: list[Any] = [None]
        with self.checking():
            if self.leads:
                box[0] = make()
        if self.size > 1:
            dist.broadcast_object_list(box, src=0, group=self.group)
        return box[0]

    def on_leader(self, act: Callable[[], object]) -> None:
        """Call `act` on the leader. The others wait, and share in any failure."""
        with self.checking():
            if self.leads:
                act()

    def agree(self, facts: Mapping[str, object]) -> None:
        """Refuse to go on unless every worker has the same facts."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, start=1):
            for name in (name for name in {**first, **theirs} if first.get(name) != theirs.get(name)):
                raise BadInput(
                    f"Workers differ in {name}: {first.get(name)} on worker 0, and {theirs.get(name)} on {rank}. "
                    "Give every machine the same shards, settings and version."
                )

    def new_group(self) -> dist.ProcessGroup:
        return dist.new_group(timeout=EXCHANGE_TIMEOUT, backend="gloo" if self.device.type == "cpu" else None)

    def on_hosts(self) -> "World":
        """Give the same workers on their CPUs, for work from disk, in which one may wait hours for another."""
        group = dist.new_group(timeout=_PATIENCE, backend="gloo") if self.size > 1 else None
        return replace(self, device=torch.device("cpu"), group=group)

    def send_to_leader(self, value: object) -> None:
        """Pairs with the leader's `receive`."""
        dist.send_object_list([value], dst=0, group=self.group)

    def receive(self, rank: int) -> Any:
        box: list[Any] = [None]
        dist.recv_object_list(box, src=rank, group=self.group)
        return box[0]

    @contextlib.contextmanager
    def checking(self) -> Iterator[None]:
        """If any worker meets bad input or a known failure in this block, all raise it, and none is left waiting.

        The block itself must make no collective call.
        """
        problem: tuple[type[Exception], str] | None = None
        try:
            yield
        except (BadInput, JobFailed) as error:
            problem = (next(kind for kind in (Outage, BadInput, JobFailed) if isinstance(error, kind)), str(error))
        for kind, message in filter(None, self.gather(problem)):
            raise kind(message)


@contextlib.contextmanager
def join(device_name: str, peer_timeout: float, report: Callable[[JobFailed], None]) -> Iterator[World]:
    """Join the workers that torchrun started, if it did: over NCCL with a GPU each, or else over gloo.

    If one of them fails, or is silent for `peer_timeout` seconds, `report` gets the cause and the process ends.
    """
    rank = int(os.environ.get("RANK", 0))
    size = int(os.environ.get("WORLD_SIZE", 1))
    device = choose_device(device_name, int(os.environ.get("LOCAL_RANK", 0)), local_workers())
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    if size == 1:
        yield World(device=device)
        return
    joined = World(rank, size, device)

    def give_up(cause: JobFailed) -> None:
        try:
            report(cause)
            for call in joined.on_peer_loss:
                call()
        finally:
            os._exit(1)

    require_launcher(peer_timeout)
    try:
        server: Any = next(dist.rendezvous("env://"))[0]
        # The store still holds what was put there before a restart by torchrun, or by a program's earlier job.
        prefix = f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/job-{next(_jobs)}"
        store = dist.PrefixStore(prefix, server)
        own_connection = dist.PrefixStore(prefix, server.clone())
        with Watchdog(own_connection, rank, size, peer_timeout, joined.is_leaving, give_up).watching():
            dist.init_process_group(
                "nccl" if on_gpu else "gloo",
                store=store,
                rank=rank,
                world_size=size,
                timeout=EXCHANGE_TIMEOUT,
                device_id=device if on_gpu else None,
            )
            yield joined
            dist.barrier()  # No machine may report success while the leader can still fail.
    except RuntimeError as error:
        plain = explained(error, rank)
        if plain is error:
            raise
        raise plain from None
    # Not on the way out of a failure: closing a group can wait for peers that are stuck in a call to us.
    dist.destroy_process_group()
    # gloo's threads may outlive that. One that frees its last tensors as the interpreter shuts down aborts the process.
    time.sleep(0.2)


def explained(error: RuntimeError, rank: int) -> RuntimeError:
    """Put a failure of gloo, NCCL or the store in plain words, and give any other as it is."""
    text = str(error)
    if isinstance(error, JobFailed):
        return error
    if "NCCL" in text and not _NCCL_LOST_PEER.search(text):
        # Its first line says only where in torch it was noticed.
        cause = " ".join(text.partition("Last error:")[2].split() or text.split())
        cure = "Give /dev/shm more room." if "/dev/shm" in cause else "NCCL_DEBUG=INFO says more."
        return JobFailed(f"NCCL failed on worker {rank}: {cause.rstrip('.')}. {cure}")
    if not (isinstance(error, dist.DistError) or _LOST_PEER.search(text) or "NCCL" in text):
        return error
    detail = re.sub(r"\[\S*\.(cc|h):\d+\] |\. This is typically.*", "", text.splitlines()[0])
    return PeerLost(f"Worker {rank} lost contact with another ({detail}). Training continues with --resume.")
