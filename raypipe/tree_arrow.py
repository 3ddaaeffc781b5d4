"""Converts groups to and from Arrow tables with a row for each node, for the object store and Parquet."""

import json
import struct
from collections.abc import Iterable
from itertools import accumulate, pairwise
from operator import attrgetter
from typing import Any

import pyarrow as pa

from raypipe.tree import Group, Node, Tree

SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        ("epoch", pa.int32()),
        ("group", pa.int64()),
        ("dataset", pa.string()),
        ("problem_id", pa.string()),
        ("tree", pa.int32()),
        ("node", pa.int32()),
        ("parent", pa.int32()),
        ("origin", pa.string()),
        ("action_ids", pa.list_(pa.int32())),
        ("logprobs", pa.list_(pa.float32())),
        ("versions", pa.list_(pa.int32())),
        ("observation_ids", pa.list_(pa.int32())),
        ("finish_reason", pa.string()),
        ("kept", pa.bool_()),
        ("reward", pa.float64()),
        ("reward_parts", pa.map_(pa.string(), pa.float64())),
        ("advantage", pa.float64()),
        ("info", pa.string()),
        ("context_kept", pa.int32()),  # Trees from the first release lack it.
    ],
    metadata={"raypipe.format": "1"},
)

# The columns that hold a number for each token, with its code in `struct`.
_TOKEN_COLUMNS = {"action_ids": "i", "logprobs": "f", "versions": "i", "observation_ids": "i"}
_NODE_FIELDS = [name for name in Node.__dataclass_fields__ if name in SCHEMA.names]


def to_table(groups: Iterable[Group]) -> pa.Table:
    places, nodes = [], []
    for group in groups:
        for tree_id, tree in enumerate(group.trees):
            about = (group.step, group.epoch, group.id, group.dataset, group.problem_id, tree_id, tree.origin)
            places += [(*about, node_id) for node_id in range(len(tree.nodes))]
            nodes += tree.nodes
    names = ("step", "epoch", "group", "dataset", "problem_id", "tree", "origin", "node")
    columns = {name: [place[index] for place in places] for index, name in enumerate(names)}
    columns |= {name: list(map(attrgetter(name), nodes)) for name in _NODE_FIELDS}
    return pa.Table.from_arrays([_array(field, columns[field.name]) for field in SCHEMA], schema=SCHEMA)


def from_table(table: pa.Table) -> list[Group]:
    """Rebuild the groups from a table whose rows are in the order that `to_table` wrote them."""
    columns = {
        name: _values(name, column) for name, column in zip(table.column_names, table.columns, strict=True)
    }
    fields = [name for name in _NODE_FIELDS if name in columns]
    groups: list[Group] = []
    for row, values in enumerate(zip(*map(columns.get, fields), strict=True)):
        if columns["node"][row] == 0:
            if columns["tree"][row] == 0:
                about = {name: columns[name][row] for name in ("dataset", "problem_id", "epoch", "step")}
                groups.append(Group(columns["group"][row], trees=[], **about))
            groups[-1].trees.append(Tree([], columns["origin"][row]))
        groups[-1].trees[-1].nodes.append(Node(**dict(zip(fields, values, strict=True))))
    return groups


def to_stream(group: Group) -> bytes:
    """Serialize a group as an Arrow record batch of `SCHEMA`, to pass between actors.

    Ray takes forty times as long to serialize the table itself.
    """
    (batch,) = to_table([group]).to_batches()
    return batch.serialize().to_pybytes()


def from_streams(streams: Iterable[bytes]) -> list[Group]:
    """Rebuild the groups that `to_stream` serialized."""
    batches = [pa.ipc.read_record_batch(pa.py_buffer(stream), SCHEMA) for stream in streams]
    return from_table(pa.Table.from_batches(batches, SCHEMA).combine_chunks())


def with_rewards(stream: bytes, group: Group) -> bytes:
    """Return a group's stream with the rewards and notes that it has now, and its tokens untouched."""
    batch = pa.ipc.read_record_batch(pa.py_buffer(stream), SCHEMA)
    for name in ("reward", "reward_parts", "info"):
        field, values = SCHEMA.field(name), list(map(attrgetter(name), group.nodes()))
        batch = batch.set_column(SCHEMA.get_field_index(name), field, _array(field, values))
    return batch.serialize().to_pybytes()


def _array(field: pa.Field, values: list[Any]) -> pa.Array:
    if field.name == "info":
        return pa.array(list(map(json.dumps, values)), field.type)
    if not (code := _TOKEN_COLUMNS.get(field.name)):
        return pa.array(values, field.type)
    # `struct` packs numbers three times as fast as Arrow converts them.
    offsets = [0, *accumulate(map(len, values))]
    packed = b"".join([struct.pack(f"{len(each)}{code}", *each) for each in values])
    flat = pa.Array.from_buffers(field.type.value_type, offsets[-1], [None, pa.py_buffer(packed)])
    starts = pa.py_buffer(struct.pack(f"{len(offsets)}i", *offsets))
    return pa.Array.from_buffers(field.type, len(values), [None, starts], children=[flat])


def _values(name: str, column: pa.ChunkedArray) -> list[Any]:
    if name == "info":
        return list(map(json.loads, column.to_pylist()))
    if name == "reward_parts":
        return [None if pairs is None else dict(pairs) for pairs in column.to_pylist()]
    if name not in _TOKEN_COLUMNS:
        return column.to_pylist()
    # Convert through NumPy, since `to_pylist` first creates an Arrow scalar for each token.
    lists = []
    for chunk in column.chunks:
        flat = chunk.values.to_numpy()
        lists += [flat[start:end].tolist() for start, end in pairwise(chunk.offsets.to_pylist())]
    return lists
