"""The sample world: invented people and towns, a passage about each, and questions on the people."""

import random
from dataclasses import dataclass

from raypipe.config.data import WorldConfig
from raypipe.problem import Dataset, Evidence, Passage, Problem

_STARTS = ["b", "br", "d", "dr", "f", "g", "h", "k", "l", "m", "n", "p", "r", "s", "t", "tr", "v", "z"]
_ENDS = ["", "l", "m", "n", "r", "s", "th", "x"]
_JOBS = [
    *("baker", "weaver", "doctor", "sailor", "teacher", "painter", "farmer", "judge", "tailor", "miner"),
    *("singer", "potter", "lawyer", "nurse", "carpenter", "poet", "hunter", "banker", "pilot", "gardener"),
]
_GOODS = [
    *("wool", "salt", "glass", "honey", "copper", "paper", "cheese", "silk", "timber", "wine"),
    *("pepper", "marble", "tea", "leather", "silver", "rice", "coal", "soap", "cotton", "amber"),
]

_PERSON_PASSAGES = [
    "{name} is a {job} who was born in {birthplace} and is married to {spouse}.",
    "{name}, a {job} married to {spouse}, was born in {birthplace}.",
]
_TOWN_PASSAGES = [
    "{name} lies on the river {river}, was founded by {founder} and exports {export}.",
    "{name}, founded by {founder}, exports {export} and stands on the river {river}.",
]
_SPOUSE_PASSAGES = [
    "{name} is a {job} who grew up in {town}.",
    "{name} grew up in {town} and works as a {job}.",
]
_DISTRACTORS = [
    "{name} is named in a letter that a {job} sent from {town}.",
    "{name} comes up in a song about the {goods} of {town}.",
    "{name} was once praised by a {job} who traded in {goods}.",
    "{name} appears in a story about a {job} of {town}.",
    "{name} is mentioned on a crate of {goods} bound for {town}.",
]
_PERSON_QUESTIONS = {
    "job": ["What is the job of {}?", "What does {} do for a living?", "Which trade does {} follow?"],
    "birthplace": ["Where was {} born?", "What is the birthplace of {}?", "Which town does {} come from?"],
    "spouse": ["Who is married to {}?", "Whom did {} marry?", "Who is the spouse of {}?"],
}
_TOWN_QUESTIONS = {
    "river": ["Which river runs through {}?", "On what river is {}?", "What waterway passes {}?"],
    "founder": ["Who founded {}?", "Who is the founder of {}?", "Who established {}?"],
    "export": ["What is exported by {}?", "Which goods come from {}?", "What is sold abroad by {}?"],
}
_TOWN_OF = ["the town where {} was born", "the birthplace of {}", "the home town of {}"]
_SPOUSE_QUESTIONS = {
    "job": ["What is the job of the spouse of {}?", "What does the spouse of {} do for a living?"],
    "town": ["Where did the spouse of {} grow up?", "In which town was the spouse of {} raised?"],
}
_TOWN_OF_SPOUSE = ["the town where the spouse of {} grew up", "the town where the spouse of {} was raised"]
_SHARES = {"test": 0.2, "validation": 0.1}  # of the people
_QUESTIONS_PER_PERSON = 2


@dataclass(frozen=True)
class _Subject:
    facts: dict[str, str]
    evidence: Evidence


def generate_world(config: WorldConfig) -> Dataset:
    """Generate the sample dataset, in which each person is asked about in only one split.

    Withheld people are asked about like the rest, but their passages are left out of the corpus.
    """
    rng = random.Random(config.seed)
    taken: set[str] = set()

    def word() -> str:
        # No word is used twice, so a name finds its own passage and gives away nothing else.
        while True:
            syllables = (rng.choice(_STARTS) + rng.choice("aeiou") for _ in range(2))
            if (name := ("".join(syllables) + rng.choice(_ENDS)).title()) not in taken:
                taken.add(name)
                return name

    def subject(passages: list[str], **facts: str) -> _Subject:
        return _Subject(facts, Evidence(facts["name"], rng.choice(passages).format(**facts)))

    taken.update(name.title() for name in (*_JOBS, *_GOODS, "river"))
    towns = {
        name: subject(_TOWN_PASSAGES, name=name, river=word(), founder=word(), export=rng.choice(_GOODS))
        for name in [word() for _ in range(config.towns)]
    }
    people, town_names = [], list(towns)
    for _ in range(config.people):
        name, job, town = f"{word()} {word()}", rng.choice(_JOBS), rng.choice(town_names)
        people.append(subject(_PERSON_PASSAGES, name=name, job=job, birthplace=town, spouse=word()))

    spouses = {}
    for facts in (person.facts for person in people if config.hops == 3):
        # The spouse's job and town differ from the person's, which would otherwise give the answer away.
        job = rng.choice([each for each in _JOBS if each != facts["job"]])
        town = rng.choice([each for each in town_names if each != facts["birthplace"]])
        spouses[facts["spouse"]] = subject(_SPOUSE_PASSAGES, name=facts["spouse"], job=job, town=town)
    # Use a separate random generator, so that withholding changes nothing else in the world.
    withheld = set(
        random.Random(config.seed).sample(range(len(people)), round(config.withheld * len(people)))
    )
    held_out = [split for split, share in _SHARES.items() for _ in range(round(share * len(people)))]
    splits: dict[str, list[Problem]] = {"train": [], "validation": [], "test": []}
    for number, person in enumerate(people):
        split = held_out[number] if number < len(held_out) else "train"
        questions = _questions(person, spouses.get(person.facts["spouse"]), towns, config.hops, rng)
        for turn, (question, answer, evidence) in enumerate(questions):
            splits[split].append(Problem("world", f"{number}-{turn}", question, (answer,), evidence))
    known = [*towns.values(), *(person for number, person in enumerate(people) if number not in withheld)]
    passages = [each.evidence for each in (*known, *spouses.values())]
    for title in [each.title for each in passages]:
        for form in rng.sample(_DISTRACTORS, config.distractors):
            words = {"job": rng.choice(_JOBS), "town": rng.choice(town_names), "goods": rng.choice(_GOODS)}
            passages.append(Evidence(title, form.format(name=title, **words)))
    return Dataset(splits, [Passage(str(row), each.title, each.text) for row, each in enumerate(passages)])


def _questions(
    person: _Subject, spouse: _Subject | None, towns: dict[str, _Subject], hops: int, rng: random.Random
) -> list[tuple[str, str, tuple[Evidence, ...]]]:
    name = person.facts["name"]
    questions: list[tuple[str, str, tuple[Evidence, ...]]] = [
        (rng.choice(wordings).format(name), person.facts[fact], (person.evidence,))
        for fact, wordings in _PERSON_QUESTIONS.items()
    ]
    if hops == 1:  # The easiest world: a small model confuses the spouse with the birthplace for many steps.
        return questions[:_QUESTIONS_PER_PERSON]
    town = towns[person.facts["birthplace"]]
    for fact, wordings in _TOWN_QUESTIONS.items():
        question = rng.choice(wordings).format(rng.choice(_TOWN_OF).format(name))
        questions.append((question, town.facts[fact], (person.evidence, town.evidence)))
    if spouse:
        town, so_far = towns[spouse.facts["town"]], (person.evidence, spouse.evidence)
        for fact, wordings in _SPOUSE_QUESTIONS.items():
            questions.append((rng.choice(wordings).format(name), spouse.facts[fact], so_far))
        for fact, wordings in _TOWN_QUESTIONS.items():
            question = rng.choice(wordings).format(rng.choice(_TOWN_OF_SPOUSE).format(name))
            questions.append((question, town.facts[fact], (*so_far, town.evidence)))
    return rng.sample(questions, _QUESTIONS_PER_PERSON)
