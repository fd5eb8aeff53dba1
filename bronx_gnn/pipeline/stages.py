"""Partitioning in stages that workers share, and that a job which is run again does not repeat.

One worker for each scratch folder reads the graph into it, unless it is alone and has the memory. What the workers
make from there on goes to the `.next/` of the shards: the clusters, the cut and each part. A stage has finished once
its last file is there.
"""

import contextlib
import hashlib
import io
import json
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from bronx_gnn import console, machine
from bronx_gnn.distributed import replacement
from bronx_gnn.distributed.world import World
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.rows import MappedRows
from bronx_gnn.partition.cut import clusters, metis
from bronx_gnn.partition.manifest import SHARDS, TABLES, Manifest
from bronx_gnn.partition.section import Section, open_sections, save_sections, section_in_memory
from bronx_gnn.partition.write import PartWriter, WrittenPart, put_in_place, write_manifest
from bronx_gnn.pipeline.plan.cutting import GIVEN
from bronx_gnn.pipeline.source import Plan, Source
from bronx_gnn.storage import files, scratch
from bronx_gnn.storage.location import Location
from bronx_gnn.version import __version__


class _Read(BaseModel, frozen=True):
    """Written last into the scratch folder. Only the release that wrote it uses it."""

    stamp: str
    """A hash of the command and its files."""
    plan: Plan


class _Graph(NamedTuple):
    plan: Plan
    sections: list[Section]
    assignment: np.ndarray | None
    """The parts that the user has assigned."""


def scratch_for(out: Location, chosen: Path | None) -> Path:
    """Name a scratch folder that belongs to the job on `out`, so that its lease covers this too."""
    if chosen is None and isinstance(out, Path):
        return out / f"{files.NEXT}-scratch"
    return (chosen or scratch.folder()) / f"bronx-{_hash(str(out.resolve()))}"


class Stages:
    def __init__(self, out: Location, folder: Path, world: World) -> None:
        """`folder` is this worker's scratch folder."""
        self.out = out
        self.folder = folder
        self.world = world
        self._graph = folder / "graph"
        self._record = self._graph / "read.json"
        self._temporary = folder / "temporary"
        self._progress = out / files.NEXT / "progress"

    def run(self, find: Callable[[], Source], check: Callable[[Plan], None]) -> Manifest:
        """A collective call. Only the workers that read call `find`, since the others need not see SOURCE."""
        self._check_shared()
        with files.provisional_folder(self.folder), self._reading_for_others() as reads:
            with self.world.checking():
                held = self._read(find()) if reads else None
            own, sections, given = held or self._stored()
            self.world.agree({"the graph": own.contents.source_digest})
            plan = self.world.from_leader(lambda: own)
            self.world.on_leader(lambda: check(plan))
            self.world.on_leader(lambda: self._begin(plan, given))
            parts = self._write(plan, sections, given)
            return self.world.from_leader(lambda: self._finish(plan, parts))

    def _check_shared(self) -> None:
        if self.world.size == 1 or not isinstance(self.out, Path):
            return
        mark = self.out / self.world.from_leader(lambda: f"{files.PARTIAL}{uuid.uuid4().hex}")
        self.world.on_leader(lambda: files.write(mark, ""))
        sees = self.world.gather(mark.exists())
        files.remove(mark)
        if not all(sees):
            raise BadInput(
                f"Worker {sees.index(False)} does not see the {self.out} of worker 0, and every worker writes shards. "
                "Choose an --out on a shared volume or in S3."
            )

    @contextlib.contextmanager
    def _reading_for_others(self) -> Iterator[bool]:
        """Whether this worker is the first of those that share its scratch folder. That one also clears it."""
        token = self.world.from_leader(lambda: uuid.uuid4().hex)
        with self.world.checking(), files.reporting_full_disk(self.folder, scratch.CURE):
            (self.folder / f"worker-{token}-{self.world.rank:06}").touch()
        marks = sorted(self.folder.glob(f"worker-{token}-*"))
        reads = int(marks[0].name.rpartition("-")[2]) == self.world.rank
        self.world.gather(None)
        if not reads:
            yield False
            return
        for entry in (*self.folder.glob("worker-*"), self._temporary):
            files.remove(entry)
        try:
            with scratch.using(self._temporary):
                yield True
        except BadInput:
            files.remove(self._graph)
            raise
        else:
            files.remove(self._graph)
        finally:
            files.remove(self._temporary)
            if not self._record.exists():
                files.remove(self._graph)
            with contextlib.suppress(OSError):
                self.folder.rmdir()

    def _read(self, source: Source) -> _Graph | None:
        """Give the graph if it can stay in memory, where no other worker needs it. Otherwise store it."""
        stamp = _hash(f"{__version__} {source.stamp() or uuid.uuid4()}")
        if self._record.exists() and json.loads(self._record.read_bytes()).get("stamp") == stamp:
            console.say(f"The graph has been read into {self.folder} already")
            return None
        files.remove(self._record)
        files.remove(self._graph)
        graphs, plan, given, is_on_disk = source.load(self.out)
        if self.world.size == 1 and not is_on_disk and plan.method != clusters.METHOD:
            return _Graph(plan, [section_in_memory(graph, is_two_way=plan.is_two_way) for graph in graphs], given)
        with scratch.reporting_full():
            save_sections(graphs, self._graph, is_two_way=plan.is_two_way)
            if given is not None:
                files.write(self._graph / "given", _as_bytes(given))
        files.write(self._record, _Read(stamp=stamp, plan=plan).model_dump_json())
        del graphs
        machine.release_freed_memory()
        return None

    def _stored(self) -> _Graph:
        plan = _Read.model_validate_json(self._record.read_bytes()).plan
        given = np.load(self._graph / "given") if plan.method == GIVEN else None
        return _Graph(plan, open_sections(self._graph), given)

    def _begin(self, plan: Plan, assignment: np.ndarray | None) -> None:
        """Keep what an earlier job has left, if it was making the same shards."""
        mark = self._progress / "job"
        given = None if assignment is None else hashlib.sha256(assignment.data).hexdigest()
        key = _hash(json.dumps([__version__, plan.contents.model_dump_json(), plan.fixed, plan.method, given]))
        replacement.finish(self.out)
        if not (mark.exists() and mark.read_bytes().decode() == key):
            files.remove(mark)
            files.remove(self.out / files.NEXT)
            files.write(mark, key)
        console.say(f"Cutting {plan.contents.name} into {console.count(plan.parts, 'part')}")

    def _cut(self, plan: Plan, section: Section, suffix: str) -> np.ndarray:
        def assign() -> np.ndarray:
            structure = section.structure() if plan.parts > 1 else section.incoming
            if plan.method != clusters.METHOD or not structure.nnz or structure.shape[0] < plan.parts:
                # Importing DGL takes longer than cutting most graphs, so only the training section pays for that.
                method = "pymetis" if suffix else plan.method
                return self.world.from_leader(lambda: metis.cut_whole(structure, plan.parts, method, self._temporary))
            structure = MappedRows(structure.indptr, structure.indices, None)
            found = self._once(f"clusters{suffix}", lambda: clusters.cluster(structure, plan.parts, self.world))
            return clusters.cut(structure, found, plan.parts, self.world, self._temporary)

        return self._once(f"cut{suffix}", assign) if plan.parts > 1 else assign()

    def _once(self, name: str, make: Callable[[], np.ndarray]) -> np.ndarray:
        file = self._progress / f"{name}.npy"
        kept = self.world.from_leader(lambda: np.load(io.BytesIO(file.read_bytes())) if file.exists() else None)
        if kept is not None:
            if self.world.leads:
                console.say(f"Using the {name} from before")
            return kept
        made = make()
        self.world.on_leader(lambda: files.write(file, _as_bytes(made)))
        return made

    def _write(self, plan: Plan, sections: list[Section], given: np.ndarray | None) -> list[WrittenPart]:
        parts = self.world.from_leader(self._finished_parts)
        schema = plan.contents.graph_schema
        written = {}
        first_node = 0
        for number, section in enumerate(sections):
            assignment = self._cut(plan, section, f" {number}" if number else "") if given is None else given
            numbers = range(number * plan.parts, (number + 1) * plan.parts)
            own = [part for part in numbers if part not in parts][self.world.rank :: self.world.size]
            with self.world.checking():
                writer = PartWriter(
                    section, assignment, schema, plan.settings.halo.candidates, first_node, numbers.start
                )
                title = "Writing" if self.world.size == 1 else "Worker 0 is writing"
                title += f" split {number + 1} of {len(sections)}, part" if len(sections) > 1 else " part"
                for part in console.counting(title, own, total=len(own), show=self.world.leads and plan.parts > 1):
                    written[part] = writer.write(part, self.out / files.NEXT)
                    files.write(self._progress / f"part-{part:05d}.json", written[part].model_dump_json())
            first_node += len(assignment)
        for theirs in self.world.gather(written):
            parts |= theirs
        return [parts[part] for part in sorted(parts)]

    def _finished_parts(self) -> dict[int, WrittenPart]:
        """Find the parts that have a record and all of their files. A kill during the last tidying may take some."""
        present = Counter(Path(name).stem for name in SHARDS.files_in(self.out / files.NEXT))
        whole = {f"{name}.json" for name, count in present.items() if count == len(TABLES)}
        records = [file for file in files.entries(self._progress) if file.name in whole]
        if records:
            console.say(f"Keeping {console.count(len(records), 'part')} from before")
        return {
            int(Path(file.name).stem.removeprefix("part-")): WrittenPart.model_validate_json(file.read_bytes())
            for file in records
        }

    def _finish(self, plan: Plan, parts: list[WrittenPart]) -> Manifest:
        manifest = write_manifest(self.out / files.NEXT, plan.contents, parts, plan.fixed, plan.made_with)
        put_in_place(self.out)
        return manifest


def _as_bytes(values: np.ndarray) -> bytes:
    content = io.BytesIO()
    np.save(content, values)
    return content.getvalue()


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
