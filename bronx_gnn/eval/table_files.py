"""Writing a table of results a piece at a time: as one file of Parquet or CSV, or as a folder of Parquet files."""

import contextlib
import gzip
import json
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from bronx_gnn import console
from bronx_gnn.distributed import replacement
from bronx_gnn.errors import BadInput
from bronx_gnn.graph.categories import as_text, is_uuid
from bronx_gnn.storage import files
from bronx_gnn.storage.location import Downloads, Location

_SUFFIXES = (".parquet", ".csv", ".csv.gz")
_FINISHED = "_SUCCESS"
"""The empty file by which Spark and its like know a folder to be whole."""
_OF_A_PREDICTION = (
    "prediction,(confidence,probabilities,entropy,epistemic,aleatoric,ood_score,prediction_set"
    "|std,epistemic,aleatoric,lower,upper,ood_score)(,positive_probability)?(,flagged)?"
)
_OF_AN_EDGE = (
    "source,destination(,source_as_of,destination_as_of)?(,relation,reversed(,source_type,destination_type)?)?"
)
_OUR_COLUMNS = re.compile(
    f"node_id,(node_type,)?(as_of,)?(split,label,)?{_OF_A_PREDICTION}(,has_row,run_id)?(,embedding)?"
    # A table of examples has the user's own names for its ids and its time, and no `has_row`.
    f"|([^,]+,){{1,3}}(node_id,(node_type,)?)?(as_of,)?(split,label,)?{_OF_A_PREDICTION},run_id(,embedding)?"
    f"|{_OF_AN_EDGE},(mean,spread,kl(,false_probability)?|effect,spread)"
    "|source,destination,(source_type,destination_type,)?(rank,positive_probability|effect,spread)"
    "|column,effect,spread,own_effect,own_spread"
)
_LONGEST_HEADER = 1000
_FORMULA = r"^[\s\x{a0}]*[=+\-@＝＋－＠]|^[\t\r]"
_PLAIN_NUMBER = r"^-\d+(\.\d+)?$"


def check_free(path: Location, *, overwrite: bool) -> None:
    if not path.name.lower().endswith(_SUFFIXES):
        raise BadInput(f"{path} should end in {', '.join(_SUFFIXES[:-1])} or {_SUFFIXES[-1]}.")
    if not path.exists():
        return
    if not is_ours(path):
        raise BadInput(f"{path} exists, and is not as bronx wrote it. Choose another name.")
    if not overwrite:
        raise BadInput(f"{path} exists. Choose another name, or pass --overwrite.")


def check_drift_report_free(path: Location) -> None:
    """Refuse a file that is no report on drift. An old report is replaced unasked, as it outlives a stopped job."""
    if path.exists() and _our_header(path)[:3] != ["column", "aspect", "has_drifted"]:
        raise BadInput(f"{path} is where the report on drift goes, and holds something else. Choose another --out.")


def is_ours(path: Location) -> bool:
    """Whether a file has the columns of one of our tables, and no more. One that a user has added to is theirs."""
    return bool(_OUR_COLUMNS.fullmatch(",".join(_our_header(path))))


def _our_header(path: Location) -> list[str]:
    """Give a file's columns, or none if it was not written as we write, or has been saved by another program."""
    if path.is_dir():
        return []
    downloads = Downloads()
    name = path.name.lower()
    with contextlib.suppress(OSError, EOFError, ValueError, zlib.error):
        if name.endswith(".parquet"):
            schema = pq.read_schema(downloads.local(path))
            return schema.names if b"version" in (schema.metadata or {}) else []
        with (gzip.open if name.endswith(".gz") else open)(downloads.local(path), "rb") as file:
            header = re.fullmatch(r'"(.+)"\n', file.readline(_LONGEST_HEADER).decode())
        return header[1].split('","') if header else []
    return []


def check_folder_free(folder: Location, *, overwrite: bool) -> None:
    replacement.finish(folder)
    found = {entry.name for entry in files.entries(folder) if not entry.name.startswith(files.WORKING_FILES)}
    is_ours = _FINISHED in found and found == set(_files_in(folder))
    if found and not (is_ours and overwrite):
        raise BadInput(f"{folder} is not empty. Choose another folder{', or pass --overwrite' if is_ours else ''}.")


def begin_folder(folder: Location) -> None:
    files.remove(folder / files.NEXT)


def next_piece(folder: Location, number: int) -> Location:
    return folder / files.NEXT / f"predictions-{number:05d}.parquet"


def finish_folder(folder: Location, pieces: int) -> None:
    files.write(folder / files.NEXT / _FINISHED, "")
    new = _files_in(folder / files.NEXT)
    if len(new) != pieces + 1:
        begin_folder(folder)
        raise BadInput(f"Not every worker sees the same {folder}. Choose one on a shared volume or in S3, or a file.")
    replacement.commit(folder, new, _files_in(folder), _FINISHED)


def _files_in(folder: Location) -> list[str]:
    """List our files in a folder, with the mark that it is finished last."""
    ours = re.compile(rf"predictions-\d+\.parquet|{_FINISHED}")
    return sorted((entry.name for entry in files.entries(folder) if ours.fullmatch(entry.name)), reverse=True)


@contextlib.contextmanager
def table_writer(path: Location) -> Iterator[Callable[[pa.Table], None]]:
    """Give a function to call with one piece or more. The file appears when the block ends well."""
    name = path.name.lower()
    guarded = 0
    with files.atomic_file(path) as partial, contextlib.ExitStack() as stack:
        sink: Any = None

        def write(table: pa.Table) -> None:
            nonlocal sink, guarded
            if name.endswith(".parquet"):
                repetitive = [each for each in ("split", "label", "prediction", "run_id") if each in table.column_names]
                sink = sink or stack.enter_context(pq.ParquetWriter(partial, table.schema, use_dictionary=repetitive))
                sink.write_table(table)
            else:
                first = sink is None
                opener = gzip.open if name.endswith(".gz") else open
                sink = sink or stack.enter_context(opener(partial, "wb"))
                guarded += write_csv(table, sink, header=first)

        yield write
    if guarded:
        console.warn(
            f"{console.count(guarded, 'cell')} of {path} would be formulas to a spreadsheet, and have been given a "
            "leading apostrophe. Parquet keeps them exactly."
        )


def write_csv(table: pa.Table, sink: IO[bytes], *, header: bool) -> int:
    """Write lists as JSON, and give the number of cells that had to be kept from being formulas."""
    columns = {}
    guarded = 0
    for name, column in zip(table.column_names, table.columns, strict=True):
        if is_uuid(column):
            column = as_text(column)
        elif pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
            risky = pc.and_not(*(pc.match_substring_regex(column, each) for each in (_FORMULA, _PLAIN_NUMBER)))
            guarded += pc.sum(risky).as_py() or 0
            column = pc.if_else(risky, pc.utf8_replace_slice(column, 0, 0, "'"), column)
        elif pa.types.is_fixed_size_list(column.type):
            joined = pc.binary_join(column.cast(pa.list_(pa.string())), ",")
            column = pc.binary_join_element_wise("[", joined, "]", "")
        elif pa.types.is_list(column.type):
            column = pa.array([json.dumps(each, ensure_ascii=False) for each in column.to_pylist()], pa.string())
        columns[name] = column
    piece = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns), piece, pyarrow.csv.WriteOptions(include_header=header))
    sink.write(piece.getvalue())
    return guarded
