"""The keys under which files keep each thing, in the order in which they are looked for."""

QUESTION = ("question", "query")
ANSWER = ("golden_answers", "answers", "possible_answers", "answer")
TEXT = ("text", "contents")
PREDICTION = ("prediction", "pred", "output")

# What a user may map a column to, and the keys that it then replaces.
MAPPABLE = {
    "question": QUESTION,
    "answer": ANSWER,
    "text": TEXT,
    "prediction": PREDICTION,
    "title": ("title",),
    "id": ("id",),
}
KNOWN = {key for keys in MAPPABLE.values() for key in keys} | {
    "prompt",
    "task_id",
    "completion",
    "tests",
    "data",
}
HOW_TO_MAP = "Name the columns after the path, as in FILE#question=COLUMN,answer=COLUMN or FILE#text=COLUMN."
