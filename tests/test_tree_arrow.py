import io

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.store.directory import to_parquet
from raypipe.tree import Group, Node, Tree
from raypipe.tree_arrow import from_streams, from_table, to_stream, to_table, with_rewards


def group(number, dataset):
    leaf = Node(1, [5], [-0.5], [4], [], "stop", {"answer": "é"}, True, 0.1, {"em": 0.0}, -1.5)
    nodes = [Node(observation_ids=[1, 2]), Node(0, [3], [-0.25], [3], [4], "stop", context_kept=1), leaf]
    return Group(number, dataset, "007", 2, [Tree(nodes), Tree(nodes[:2], origin="candidate 1")], step=9)


def test_groups_come_back_whole_from_arrow_and_from_parquet():
    groups = [group(0, "a"), group(1, "b")]
    assert from_streams(map(to_stream, groups)) == groups
    assert from_streams([]) == []
    assert from_table(pq.read_table(io.BytesIO(to_parquet(groups)))) == groups


def test_a_stream_takes_new_rewards_and_notes():
    scored, stream = group(0, "a"), to_stream(group(0, "a"))
    root, _, leaf = scored.trees[0].nodes
    leaf.reward, leaf.reward_parts, root.info = 0.75, {"f1": 0.5, "em": 1.0}, {"seen": [1]}
    assert from_streams([with_rewards(stream, scored)]) == [scored] != [group(0, "a")]


def test_a_slice_of_a_table_in_several_chunks_comes_back():
    table = pa.concat_tables([to_table([group(0, "a"), group(1, "b")]), to_table([group(2, "c")])])
    assert from_table(table.slice(5)) == [group(1, "b"), group(2, "c")]


def test_a_row_for_each_node_with_nulls_where_no_path_ends():
    table = to_table([group(0, "a")]).to_pydict()
    assert table["parent"] == [None, 0, 1, None, 0]
    assert table["tree"] == [0, 0, 0, 1, 1]
    assert table["advantage"] == [None, None, -1.5, None, None]
    assert group(0, "a").oldest_version() == 3
