import pytest

from raypipe.config.data import WorldConfig
from raypipe.config.search import Bm25Config
from raypipe.data.files import write_dataset
from raypipe.data.world import generate_world
from raypipe.services.retrieval.index import open_index
from raypipe.util.storage import Folder

WORLD = generate_world(WorldConfig())
PROBLEMS = [problem for split in WORLD.splits.values() for problem in split]


def test_the_world_follows_from_its_seed():
    assert generate_world(WorldConfig()) == WORLD != generate_world(WorldConfig(seed=1))


def test_no_held_out_subject_is_asked_about_in_training():
    training = " ".join(problem.question for problem in WORLD.splits["train"])
    assert len(WORLD.splits["test"]) >= 200
    for problem in WORLD.splits["test"] + WORLD.splits["validation"]:
        assert problem.evidence[0].title in problem.question
        assert problem.evidence[0].title not in training


@pytest.mark.parametrize(("hops", "distractors"), [(1, 0), (2, 0), (3, 1)])
def test_every_answer_needs_all_its_hops_and_search_finds_each(tmp_path, hops, distractors):
    world = generate_world(WorldConfig(hops=hops, distractors=distractors))
    problems = [problem for split in world.splits.values() for problem in split]
    write_dataset(world, Folder(str(tmp_path)))
    index = open_index(str(tmp_path / "corpus.jsonl"), Bm25Config(), tmp_path)
    assert {len(problem.evidence) for problem in problems} == set(range(1, hops + 1))
    for problem in problems:
        known = problem.question
        for evidence in problem.evidence:
            assert evidence.title in known
            assert (
                problem.answers[0] not in known.replace(",", " ").replace(".", " ").replace("?", " ").split()
            )
            (hits,) = index.search([evidence.title], 1 + distractors)
            assert [hit.passage.title for hit in hits] == [evidence.title] * (1 + distractors)
            assert evidence.text in [hit.passage.text for hit in hits]
            known += f" {evidence.text}"
        assert problem.answers[0] in known


def test_withheld_people_are_asked_about_but_not_in_the_corpus():
    world = generate_world(WorldConfig(withheld=0.25))
    corpus = " ".join(passage.text for passage in world.corpus)
    problems = [problem for split in world.splits.values() for problem in split]
    assert sum(problem.evidence[0].title not in corpus for problem in problems) == len(problems) / 4
    assert problems == PROBLEMS
