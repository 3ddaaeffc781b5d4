import gzip
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe.config.loading import load_recipe
from raypipe.data.corpus import read_corpus
from raypipe.data.files import read_problems
from raypipe.problem import Passage
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError
from tests.data.saving import saved, tarred

ROWS = [
    {"question": "Où?", "golden_answers": ["007", "Bond"]},
    {"question": "A\u2028b?", "golden_answers": ["x"]},
]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
TABLE = 'Question|Answers\nOù?|"[""007"", ""Bond""]"\nA\u2028b?|x\n'


def parquet(rows):
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()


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
        gzip.compress(parquet(ROWS)),
        tarred({"a/rows": LINES.encode(), "a/._rows": b"\xff", "README.md": b"Hello"}),
        gzip.compress(tarred({"a": parquet(ROWS[:1]), "b": gzip.compress(json.dumps(ROWS[1:]).encode())})),
        json.dumps({key: {str(n): row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}).encode(),
        TABLE.encode(),
        TABLE.replace("|", "\t").replace("\n", "\r\n").encode("utf-16"),
        ("Our questions|\n|\n" + TABLE + "|\n\n").replace("|", ";").encode("utf-8-sig"),
        ("sep=,\n" + TABLE).replace("|", ", ").encode(),
    ],
    ids=range(17),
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
        (b'{"frage": "q", "answer": "a"}', "line 1: `question` .*found: frage.*FILE#question=COLUMN"),
        (b'{"question": "q", "answer": NaN}', "line 1: `golden_answers`"),
        (parquet([{"question": "q", "answer": float("nan")}]), "row 1: `golden_answers`"),
        (gzip.compress(LINES.encode(), mtime=0)[:10] + b"\xff" * 40, "damaged archive"),
        (b"Frage,Antwort\nq,a", "nor a table with a header.*FILE#question=COLUMN"),
        (b"question,answer\n\nWhere, then?,a", "line 3: it has more cells"),
        (b'question,answer\n"q,a\nr,b', "line 2: a quotation mark"),
        (b"question,answer,Answer\nq,a,b", "two columns are called answer"),
        (b"question,answer\nq,[]", "line 2: `golden_answers`.* is missing or empty"),
        (b"PK\x03\x04", "damaged archive"),
        (tarred({"a": LINES.encode() * 99})[:2000], "damaged archive"),
        (b"\xd0\xcf\x11\xe0" + bytes(600), "Save it as .xlsx or CSV"),
        (gzip.compress(LINES.encode(), mtime=0)[:-12], "damaged archive"),
        (parquet(ROWS)[:50], "damaged Parquet"),
    ],
    ids=range(18),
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
    splits = make_task(
        load_recipe("quickstart", [f"data.train={saved(tmp_path, rows)}", "data.validation_share=0.2"])
    ).load_splits()
    assert [len(splits[name]) for name in ("train", "validation", "test")] == [80, 20, 0]
    assert not {p.question for p in splits["train"]} & {p.question for p in splits["validation"]}


def test_a_cell_stays_text_and_columns_can_be_mapped(tmp_path):
    file = saved(tmp_path, b"Frage;question;Antwort\nWer?;not this;007\nWann?;nor this;1990\n", "a#b=c")
    problems = read_problems(f"{file}#question=frage,answer=Antwort", "d")
    assert [(p.question, p.answers) for p in problems] == [("Wer?", ("007",)), ("Wann?", ("1990",))]
    assert read_problems(f"{Path(file).as_uri()}#question=frage,answer=Antwort", "d") == problems


@pytest.mark.parametrize(
    "row",
    [
        {"question": "q", "answer": "a", "answer_aliases": ["b", "a"]},
        {"question": "q", "answers": {"text": ["a", "b"], "answer_start": [1, 2]}},
        {"question": "q", "answer": {"value": "a", "aliases": ["b"]}},
        {
            "prompt": [{"role": "user", "content": "Go. Question: q\n"}],
            "reward_model": {"ground_truth": {"target": ["a", "b"]}},
        },
        {
            "data": [
                {
                    "paragraphs": [
                        {"qas": [{"id": 1, "question": "q", "answers": [{"text": "a"}, {"text": "b"}]}]}
                    ]
                }
            ]
        },
    ],
    ids=["musique", "squad on the hub", "triviaqa", "verl", "squad"],
)
def test_each_publishers_layout(tmp_path, row):
    (problem,) = read_problems(saved(tmp_path, json.dumps(row).encode()), "d")
    assert (problem.question, problem.answers) == ("q", ("a", "b"))


@pytest.mark.parametrize("pattern", ["{}/part-*.csv", "file://{}/part-*.csv", "{}/**/part-?.csv", "p*v"])
def test_a_glob_reads_its_files_in_order(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    for name in ("part-2.csv", "part-1.csv", "other.csv"):
        saved(tmp_path, f"question,answer\n{name},a".encode(), name)
    assert [(p.id, p.question) for p in read_problems(pattern.format(tmp_path), "d")] == [
        ("0", "part-1.csv"),
        ("1", "part-2.csv"),
    ]


@pytest.mark.parametrize(
    ("content", "mapping", "answers"),
    [
        ('{"Data": [{"Question": "q", "Answer": {"Value": "A", "Aliases": ["B"]}}]}', "", ("A", "B")),
        (
            "question,answers\nq,\"{'text': array(['A', 'B'], dtype=object), 'answer_start': [1]}\"",
            "",
            ("A", "B"),
        ),
        ('question,answers\nq,"[1990, 1.50]"', "", ("1990", "1.50")),
        ("question,answer\nq,[1990]", "", ("[1990]",)),
        ("question,answer,evidence,prompt,data\nq,A,some text,Be brief.,x", "", ("A",)),
        ("prompt,answer\nq,A", "#question=prompt", ("A",)),
        ("[2024] export\nquestion,answer,answerable\nq,A,True\nr,B,False", "", ("A",)),
    ],
)
def test_nested_values_in_cells_and_unrelated_columns(tmp_path, content, mapping, answers):
    (tmp_path / "file").write_text(content)
    (problem,) = read_problems(f"{tmp_path}/file{mapping}", "d")
    assert (problem.question, problem.answers, problem.prompt) == ("q", answers, ())


@pytest.mark.parametrize(
    ("name", "content", "read", "message"),
    [
        ("part.jsonl", '{"text": "t"}', "", "holds data files, such as part.jsonl"),
        ("part.jsonl.zst", "", "", "holds data files, such as part.jsonl.zst"),
        ("a.csv", "text,Titel\nt,T", "/a.csv#title=Title", "there is no column title"),
        ("a.tsv", 'text\ttitle\n"one\tT\ntwo\tT\n12"\tT', "/a.tsv", "takes in whole rows"),
    ],
)
def test_what_would_be_misread_in_silence_is_refused(tmp_path, name, content, read, message):
    (tmp_path / "README.md").write_text("About this.")
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        list(read_corpus(f"{tmp_path}{read}"))
