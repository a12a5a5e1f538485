"""What a model is asked when it writes its own calibration or held-out text.

Every wording and every subject belongs to one side only, by its place in the list.
"""

import random
from collections.abc import Iterator
from itertools import product

_PROMPTS = {
    "advice": (
        "I need help with {}. Where should I begin?|Give me a short checklist for {}.|"
        "What do beginners get wrong about {}?|A friend keeps putting off {}. What can I say?|"
        "Make a plan for {} on a small budget.|Which is the hardest part of {}, and why?",
        "moving to another city|cooking for twelve guests|training for a long run|"
        "repairing a bicycle|asking for a raise|learning the piano|keeping bees|painting a kitchen|"
        "saving for a house|adopting an old dog|preparing for an exam|growing tomatoes",
    ),
    "arithmetic": (
        "Work through an example of {}, step by step.|Set and solve a word problem about {}.|"
        "Teach {} with small numbers.|Show a calculation that involves {}, then check it.|"
        "Write a quiz on {} with the answers.|Which formula is used for {}? Apply it once.",
        "compound interest|adding fractions|the area of a circle|quadratic equations|percentages|"
        "prime factors|average speed|the odds in a dice game|unit conversion|long division|"
        "the slope of a line|right triangles",
    ),
    "code": (
        "Write a Python function to {}.|Show me how to {} in JavaScript.|"
        "I need a C program that can {}.|In Rust, how would you {}? Include the code.|"
        "Give me a shell script to {}.|Use Java to {}, and comment each step.",
        "count the words in a file|merge two sorted lists|parse a date|find duplicate rows|"
        "reverse a linked list|retry a failed request|rename many files|multiply two matrices|"
        "check that brackets balance|cache recent results|walk a directory tree|shuffle a deck",
    ),
    "knowledge": (
        "Explain {} to a curious student.|Write an encyclopedia entry on {}.|"
        "What are the main facts about {}?|Why should anyone care about {}?|"
        "Summarize the history of {}, with dates.|Describe {} as a newspaper would.",
        "ocean tides|the printing press|vaccines|the Silk Road|volcanoes|central banks|"
        "photosynthesis|the Roman Senate|jazz|bird migration|the steam engine|black holes",
    ),
    "languages": (
        "Escribe un párrafo sobre {}.|Écris un court texte sur {}.|"
        "Erzähle mir etwas über {}.|Scrivi una breve guida su {}.|"
        "请介绍一下{}。|{}について教えてください。",
        "Madrid|Mozart|Tokyo|Picasso|Linux|Toronto|Einstein|Nairobi|Lego|Chopin|Oslo|Darwin",
    ),
    "stories": (
        "Tell a story about {}.|Write a diary page by {}.|Write a dialogue between a child and {}.|"
        "Compose a poem about {}.|Begin a mystery novel that features {}.|"
        "Draft a letter home from {}.",
        "a lighthouse keeper|a retired astronaut|a fox in winter|a night-shift baker|"
        "a forgetful king|a lost violinist|a robot gardener|a ferry captain|a young mapmaker|"
        "an honest thief|a mountain doctor|a travelling clockmaker",
    ),
}
DOMAINS = tuple(_PROMPTS)


def prompts(domain: str, side: int, rng: random.Random) -> Iterator[str]:
    """Without end. `side` is 0 or 1. No prompt comes again before all have come."""
    wordings, subjects = (each.split("|")[side::2] for each in _PROMPTS[domain])
    every = [wording.format(subject) for wording, subject in product(wordings, subjects)]
    while True:
        yield from rng.sample(every, len(every))
