"""Working out a database's layout: the ids, keys, times and categories of its tables, and what is left out."""

import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bronx_gnn import console
from bronx_gnn.columns.choose import has_decimals, is_list
from bronx_gnn.config.layout import Key, TableLayout
from bronx_gnn.config.schema import Tables
from bronx_gnn.database.hindsight import filled_in_later
from bronx_gnn.database.names import Names
from bronx_gnn.database.relational.catalogue import Entry
from bronx_gnn.database.relational.keys import References, find_id, find_keys, read_times
from bronx_gnn.database.rows import date_columns, find_time, label_names, may_be_a_time, time_names
from bronx_gnn.errors import BadInput, suggest
from bronx_gnn.graph.records import SECONDS_IN_A_DAY
from bronx_gnn.tables.cells import Cells
from bronx_gnn.tables.derived import Held
from bronx_gnn.tables.headers import start_of_nodes
from bronx_gnn.tables.ids import is_named_like_a_key, looks_like_id
from bronx_gnn.tables.inputs import TableInputs
from bronx_gnn.tables.splits import is_split
from bronx_gnn.tables.table import Table, is_text
from bronx_gnn.tables.times import are_dates, are_iso_dates

MOST_KEYS = 500
_SMALL_TABLE = 200
"""The most rows of a table whose key is a category too, and the most values of any other code."""
_SHARE_OF_SLIPS = 0.01
"""Less text than this among numbers is taken for mistakes, which the reader refuses by their lines."""
_SHARE_OF_LATER_ROWS = 0.2
_SHARE_OF_BLANK_TIMES = 0.01
_SAMPLE = slice(0, 200_000)
_LATER = re.compile(
    r"(?i)total|count(?!r|y)|^(num|n)_|lifetime|ltv|balance|last|latest|updated|modified|status|state$|outcome|result$|"
    r"closed|cancel|refund|return|churn|deleted|active|shipped|delivered|paid|resolved|reputation|views|score$"
)


def check_keys(declared: Mapping[str, Entry]) -> None:
    """Refuse declared keys that cannot be read, before any row is."""
    keys = [(name, key) for name, entry in declared.items() for key in entry.foreign_keys]
    _check_count(len(keys))
    for name, key in keys:
        if len(key.columns) > 1:
            raise BadInput(
                f"{name} refers to {key.table} by several columns ({', '.join(key.columns)}), which cannot be read. "
                f"Give {key.table} an id of one column, or list the tables and keys to use in tables.layout."
            )


def _check_count(keys: int) -> None:
    if keys > MOST_KEYS:
        raise BadInput(f"The database has {keys:,} keys, and the limit is {MOST_KEYS}. List some in tables.layout.")


def infer_layout(
    tables: Mapping[str, Held], declared: Mapping[str, Entry], inputs: TableInputs, left_out: list[str]
) -> list[TableLayout]:
    """Work out each table's layout. What is left out is added to that list, with the reason."""
    options = inputs.options
    examples = {}
    if None in inputs.by_name("examples"):
        examples["examples"] = inputs.open("examples", None, partial(start_of_nodes, options, None))
    _check_names({**examples, **tables}, options)
    if len(examples) == len(inputs.by_name("examples")):  # Those of a named kind are opened later.
        _check_roles([*examples.values(), *tables.values()], options)
    reasons = {name: _reason_to_leave_out(table, inputs) for name, table in tables.items()}
    left_out += [f"{name} ({reason})" for name, reason in reasons.items() if reason]
    tables = {name: table for name, table in tables.items() if not reasons[name]}
    references = References(tables)
    ids = {name: _id(name, table, declared[name]) for name, table in tables.items()}
    named = {name: column for name, column in ids.items() if column is not None}
    times = {name: _time(name, table, ids[name], options) for name, table in tables.items()}
    keys = {}
    for name, table in tables.items():
        found = _declared_keys(name, tables, declared, ids) or find_keys(name, tables, named, references, left_out)
        keys[name] = [key for key in found if key.column not in _dropped(name, table, options)]
    _check_count(sum(map(len, keys.values())))

    def refers_ahead(name: str, key: Key) -> bool:
        """Whether a key is such as a customer's last order. It would hold the customer back until then."""
        own = times[name]
        theirs = times[key.table]
        if own is None or theirs is None:
            return False
        rows = references.follow(name, key.column, key.table, key.to or ids[key.table] or "").rows
        first, is_date = read_times(tables[name], own)
        second, _ = read_times(tables[key.table], theirs)
        # A day's grace, since one table may have dates where the other has times of day.
        is_later = second[rows[rows >= 0]] > first[rows >= 0] + SECONDS_IN_A_DAY * is_date
        return is_later.sum() > _SHARE_OF_LATER_ROWS * len(is_later)

    has_dates = any(are_dates(tables[name].cells(time, _SAMPLE)) for name, time in times.items() if time)

    def shows_what_follows(name: str) -> dict[str, str]:
        table = tables[name]
        features = (*options.feature_columns, *options.categorical, *options.text)
        spared = {ids[name], *map(table.find, filter(None, (*label_names(options, table), options.split, *features)))}
        own_keys = {ids[name], *(key.column for key in keys[name])}
        return filled_in_later(table, table.content, times[name], spared, keys=own_keys, hides_dates=has_dates)

    later: dict[str, list[str]] = {}
    for name in tables:
        later[name] = [key.column for key in keys[name] if refers_ahead(name, key)]
        left_out += [f"{name}.{column} (it refers to later rows, so it was filled in later)" for column in later[name]]
        told = shows_what_follows(name) if any(times.values()) else {}
        already_out = {*later[name], *_dropped(name, tables[name], options)}
        more = [column for column in told if column not in already_out]
        later[name] += more
        left_out += [f"{name}.{column} ({told[column]})" for column in more]
        keys[name] = [key for key in keys[name] if key.column not in later[name]]

    joined = {name for name in tables if keys[name]} | {key.table for own in keys.values() for key in own}
    if not joined:
        raise BadInput(
            "No key joins two tables. Declare the keys, name them like user_id, or list them in tables.layout."
        )
    left_out += [f"{name} (no key leads to it or from it)" for name in tables if name not in joined]
    small = {name for name, table in tables.items() if table.count_rows() <= _SMALL_TABLE and not times[name]}
    layout = []
    for name in (name for name in tables if name in joined):
        table = tables[name]
        out = [*_dropped(name, table, options), *later[name]]
        taken = {ids[name], times[name], *out, *(key.column for key in keys[name])}
        taken |= {table.find(each) for each in (*label_names(options, table), *options.text, *options.categorical)}
        kinds = {each: _kind_of_codes(table.cells(each, _SAMPLE)) for each in table.columns if each not in taken}
        mixed = [column for column, kind in kinds.items() if kind == "mixed"]
        out += mixed
        left_out += [f"{name}.{column} (numbers mixed with text)" for column in mixed]
        codes = [key.column for key in keys[name] if key.table in small and key.column != ids[name]]
        codes += [column for column, kind in kinds.items() if kind == "codes"]
        own = TableLayout(name=name, id=ids[name], time=times[name], keys=keys[name], categories=codes, left_out=out)
        layout.append(own)
    return layout


def _check_names(tables: Mapping[str, Table], options: Tables) -> None:
    """Refuse a column's name that no table has."""
    for option in ("feature_columns", "drop_columns", "categorical", "text", "time"):
        given = getattr(options, option)
        for name in time_names(given) if option == "time" else given:
            if not any(_column_named(own, table, name) for own, table in tables.items()):
                raise BadInput(f'No table has a column "{name}" for --{option.replace("_", "-")}. Check the name.')


def _check_roles(tables: Sequence[Table], options: Tables) -> None:
    for option, name in (("--label", options.label), ("--split", options.split)):
        if name and not any(table.find(name, name.partition(",")[0]) for table in tables):
            known = [column for table in tables for column in table.columns]
            raise BadInput(f'No table has a column "{name}" for {option}. {suggest(name, known)}')


def _column_named(table_name: str, table: Table, name: str) -> str | None:
    """Find the column that is named as COLUMN or as TABLE.COLUMN."""
    prefix = f"{table_name}."
    return table.find(name) or (table.find(name[len(prefix) :]) if name.lower().startswith(prefix.lower()) else None)


def _dropped(name: str, table: Held, options: Tables) -> list[str]:
    return list(filter(None, (_column_named(name, table, each) for each in options.drop_columns)))


def _reason_to_leave_out(table: Held, inputs: TableInputs) -> str | None:
    """Say why a table is not read. Another task's examples are dated before their outcomes, and would leak them."""
    if not table.count_rows():
        return "no rows"
    has_labels = not inputs.by_name("examples") and any(map(table.find, label_names(inputs.options, table)))
    samples = (table.cells(column, _SAMPLE) for column in table.columns)
    has_split = any(is_text(cells.values) and len(cells.values.unique()) <= 4 and is_split(cells) for cells in samples)
    return "a table of examples, since it has a split" if has_split and not has_labels else None


def _id(name: str, table: Held, declared: Entry) -> str | None:
    if declared.primary_key:
        return declared.primary_key[0] if len(declared.primary_key) == 1 else None
    return find_id(name, table)


def _declared_keys(
    name: str, tables: Mapping[str, Held], declared: Mapping[str, Entry], ids: Mapping[str, str | None]
) -> list[Key]:
    """Match declared keys to columns. SQLite keeps a key's names as they were typed, in any letter case."""
    names = Names(list(tables))
    keys = {}
    for [column], table, [to] in declared[name].foreign_keys:
        target = names.spelling(table)
        own = tables[name].find(column)
        theirs = (tables[target].find(to) if to else ids[target]) if target in tables else None
        if own and theirs:
            keys[own] = Key(column=own, table=target, to=None if theirs == ids[target] else theirs)
    return [keys[column] for column in tables[name].columns if column in keys]


def _time(name: str, table: Held, id_column: str | None, options: Tables) -> str | None:
    """Give the column that the user has named, or else the one column of dates that is filled."""
    named = find_time(table, [name], time_names(options.time))
    if named:
        return named
    features = map(table.find, (*options.feature_columns, *options.categorical))
    taken = {id_column, *_dropped(name, table, options), *features}
    free = [column for column in table.columns if column not in taken and not is_named_like_a_key(column)]
    dates = date_columns(table, free)
    for column in (column for column in dates if not are_iso_dates(table.cells(column, _SAMPLE))):
        if table.cells(column, _SAMPLE).known.null_count == 0:
            read_times(table, column)  # Its error names the cell.
        dates = [each for each in dates if each != column]
    blanks = {column: np.isnan(read_times(table, column)[0]).mean() for column in dates}
    filled = [column for column in dates if not blanks[column]]
    if len(filled) > 1:
        raise BadInput(
            f"{table.name} has dates in {console.listing(filled)}. Name the one at which a row came to be, as in "
            f"--time {shlex.quote(f'{name}.{filled[0]}')}, and any that are set later with --drop-columns."
        )
    if filled:
        return filled[0]
    for column in free:
        cure = f"Name it with --time {shlex.quote(f'{name}.{column}')}, or else with --drop-columns."
        if blanks.get(column, 1) <= _SHARE_OF_BLANK_TIMES:
            first = int(np.isnan(read_times(table, column)[0]).argmax())
            raise BadInput(f"{table.where(first)}: {column} may be its time, but this row has none. {cure}")
        if may_be_a_time(table, column) and _are_numbers(table.cells(column, _SAMPLE)):
            raise BadInput(f"{table.name}: {column} may be its time, though it has numbers and not dates. {cure}")
    return None


def _are_numbers(cells: Cells) -> bool:
    return cells.share_of_numbers() == 1 and not cells.known.null_count


def _kind_of_codes(cells: Cells) -> str | None:
    """Tell `codes` that look like ids or amounts, such as positions with an R for retired, from `mixed` columns."""
    if not (is_text(cells.values) or pa.types.is_integer(cells.values.type)) or is_list(cells):
        return None
    share = cells.share_of_numbers()
    # Blanks do not count as rows. A name that few rows have would pass for a code, and a model would learn it by heart.
    filled = cells.known.drop_null()
    are_few = 1 < pc.count_distinct(filled).as_py() <= min(_SMALL_TABLE, len(filled) / 4)
    if 0.5 < share < 1:
        return "codes" if are_few and not has_decimals(cells) else "mixed" if share < 1 - _SHARE_OF_SLIPS else None
    is_code = is_named_like_a_key(cells.name) or (looks_like_id(cells.name) and share <= 0.5)
    return "codes" if are_few and is_code else None


def suspect_columns(tables: Mapping[str, Held], layout: Sequence[TableLayout], options: Tables) -> list[str]:
    """List the columns that may have been filled in later: dates besides a row's own, and those named like it."""
    if not any(table.time for table in layout):
        return []
    found = []
    for own in layout:
        table = tables[own.name]
        taken = {own.id, own.time, *own.left_out, *map(table.find, label_names(options, table))}
        taken |= {key.column for key in own.keys} - {*own.categories}
        free = [column for column in table.columns if column not in taken]
        dates = date_columns(table, free)
        found += [f"{own.name}.{column}" for column in free if _LATER.search(column) or column in dates]
    return found
