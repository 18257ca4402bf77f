"""The prompts of drafts.py."""

# The answer repeats most of the input.
EDITS = [
    """Fix the spelling in this text, and give only the corrected text.

The ferry leaves the harbour at seven evry morning and reaches the island two hours later. \
Passengers who bring a bicycle must arive twenty minutes early, because the lower deck is loaded \
first. In winter the crossing is somtimes cancelled, and tickets can then be used on any other day \
of the same month.""",
    """Rename the variable `total` to `subtotal` in this function, and give only the new code.

def price_of(basket, discounts, tax_rate):
    total = 0
    for item in basket:
        total += item.price * item.count
    for discount in discounts:
        if discount.applies_to(basket):
            total -= discount.amount
    return round(total * (1 + tax_rate), 2)""",
    """Quote the rule about dogs word for word.

1. The garden opens at eight and closes at dusk.
2. Dogs are welcome on the gravel paths if they are kept on a short lead, but they may not enter \
the glasshouses, the vegetable beds or the playground, and their owners must clean up after them \
before leaving by the north gate.
3. Fruit may not be picked.""",
    """Set the port to 9090 in this JSON, and give the whole of it again.

{"name": "inventory", "host": "localhost", "port": 8080, "workers": 4, "log": {"level": "info", \
"file": "/var/log/inventory.log"}, "features": ["search", "export", "audit"]}""",
    """Rewrite this note with "Thursday" in place of "Tuesday". Change nothing else.

Dear all, the meeting about the new roof has moved to Tuesday at ten, in the small room behind the \
library. Please bring the two offers that we received last week. If you cannot come on Tuesday, \
send your comments to the office before noon on Monday.""",
    """Add a docstring to this function, and give the whole function.

def merge(left, right):
    merged = []
    while left and right:
        if left[0] <= right[0]:
            merged.append(left.pop(0))
        else:
            merged.append(right.pop(0))
    return merged + left + right""",
]

# Each subject with each form makes an open question.
SUBJECTS = [
    "tides",
    "sourdough bread",
    "chess openings",
    "old maps",
    "honey bees",
    "jazz",
    "volcanoes",
    "inflation",
    "sleep",
    "bridges",
    "deserts",
    "libraries",
    "vaccines",
    "comets",
    "pottery",
    "glaciers",
]
FORMS = [
    "What should I know about {}?",
    "Tell a short story about {}.",
    "Why do people study {}?",
    "Explain {} to a child.",
]
QUESTIONS = [
    FORMS[(i + i // len(SUBJECTS)) % len(FORMS)].format(SUBJECTS[i % len(SUBJECTS)])
    for i in range(len(SUBJECTS) * len(FORMS))
]
