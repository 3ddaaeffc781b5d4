import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe.config.recipe import DataConfig
from raypipe.data.files import read_corpus, read_problems
from raypipe.data.problem import Passage
from raypipe.data.splits import load_splits
from raypipe.errors import InputError

ROWS = [
    {"question": "Où?", "golden_answers": ["007", "Bond"]},
    {"question": "A\u2028b?", "golden_answers": ["x"]},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


def saved(tmp_path, content, name="file"):
    (tmp_path / name).write_bytes(content)
    return str(tmp_path / name)


@pytest.mark.parametrize(
    "content",
    [
        LINES.encode(),
        ("\r\n" + LINES.replace("\n", "\r\n\r\n")).encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.encode("utf-16-le"),
        LINES.replace("question", "Question").replace("golden_answers", "ANSWER").encode(),
        gzip.compress(LINES.encode("utf-16"), mtime=0),
        json.dumps(ROWS).encode(),
        json.dumps(ROWS, indent=2).encode(),
        parquet(ROWS),
    ],
    ids=range(9),
)
def test_questions_read_the_same_however_they_were_saved(tmp_path, content):
    problems = read_problems(saved(tmp_path, content), "d")
    assert [(p.id, p.question, p.answers) for p in problems] == [
        ("0", "Où?", ("007", "Bond")),
        ("1", "A\u2028b?", ("x",)),
    ]


def test_numbers_stay_as_written(tmp_path):
    (problem,) = read_problems(saved(tmp_path, b'{"id": 0, "question": "q", "answers": [1.50, 0]}'), "d")
    assert (problem.id, problem.answers) == ("0", ("1.50", "0"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"[]", "is empty"),
        (LINES.encode() + b'\n\n{"question": "cut', "line 4: not valid JSON"),
        (LINES.encode() + b'\n{"question": "q", "answer": []}', "line 3: `golden_answers`"),
        (b'{"query": "q", "answer": "a"}', "line 1: `question` is missing.*found: query"),
        (b'{"question": "q", "answer": NaN}', "line 1: `golden_answers`"),
        (parquet([{"question": "q", "answer": float("nan")}]), "row 1: `golden_answers`"),
        (gzip.compress(LINES.encode(), mtime=0)[:10] + b"\xff" * 40, "damaged gzip"),
        (b"question,answer\nq,a", "not JSON"),
        ('{"question": "é", "answer": "a"}'.encode("cp1252"), "Save it as UTF-8"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "damaged gzip"),
        (parquet(ROWS)[:50], "damaged Parquet"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_problems(saved(tmp_path, content), "d")


def test_both_corpus_layouts(tmp_path):
    rows = b'{"id": "9", "contents": "\\"T\\"\\nOne\\ntwo"}\n{"title": "U", "text": "Three"}'
    assert list(read_corpus(saved(tmp_path, rows))) == [
        Passage("9", '"T"', "One\ntwo"),
        Passage("1", "U", "Three"),
    ]


def test_a_given_title_is_not_replaced_by_the_first_paragraph(tmp_path):
    rows = b'{"title": "T \\ud800", "contents": "One\\ntwo"}'
    assert list(read_corpus(saved(tmp_path, rows))) == [Passage("0", "T ?", "One\ntwo")]


def test_validation_is_held_out_of_train_by_question(tmp_path):
    rows = json.dumps([{"question": f"q{n % 50}", "answer": "a"} for n in range(100)]).encode()
    splits = load_splits(DataConfig(train=saved(tmp_path, rows), corpus="c", validation_share=0.2))
    assert [len(splits[name]) for name in ("train", "validation", "test")] == [80, 20, 0]
    assert not {p.question for p in splits["train"]} & {p.question for p in splits["validation"]}
