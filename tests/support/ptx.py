"""Reads PTX far enough to list its instructions, and to follow its registers through branches."""

import re

_REGISTER = re.compile(r"%(?:p|rs|r|rd|f|fd)\d+")
_STATEMENT = re.compile(r"(?:@!?(%?\w+)\s+)?([a-z][\w.:]*)(?:\s+(.*))?", re.DOTALL)
_WRITES_NOTHING = ("st.", "cp.", "red.", "bar.", "bra", "ret", "brkpt")


def statements_of(ptx):
    """A label as a string; an instruction as (predicate, name, operands)."""
    text = re.sub(r"//.*", "", ptx)
    for part in re.split(r";|(\$\w+):", text[text.index("{") :]):
        part = (part or "").lstrip("{} \t\n").rstrip()
        if part.startswith("$"):
            yield part
        elif match := _STATEMENT.fullmatch(part):
            yield match[1] or "", match[2], match[3] or ""


def instructions_of(ptx):
    return {each[1] for each in statements_of(ptx) if isinstance(each, tuple)}


def undefined_registers(ptx):
    """Those that some path from the kernel's start reads before it writes them."""
    blocks, block = {}, None

    def start(label):
        nonlocal block
        if block and block["falls"]:
            block["next"].append(label)
        block = blocks[label] = {"reads": set(), "writes": set(), "next": [], "falls": True}

    start("start")
    for number, statement in enumerate(statements_of(ptx)):
        if isinstance(statement, str):
            start(statement)
            continue
        predicate, name, operands = statement
        written = (
            "" if name.startswith(_WRITES_NOTHING) else re.match(r"\{.*?\}|[^,]*", operands)[0]
        )
        read = _REGISTER.findall(f"{predicate} {operands[len(written) :]}")
        block["reads"] |= set(read) - block["writes"]
        block["writes"] |= set(_REGISTER.findall(written))
        if name.startswith(("bra", "ret")):
            block["next"] += [operands] if operands else []
            block["falls"] = bool(predicate)
            start(number)

    live, has_grown = {label: set(each["reads"]) for label, each in blocks.items()}, True
    while has_grown:
        has_grown = False
        for label, each in reversed(blocks.items()):
            later = set().union(*(live[x] for x in each["next"])) - each["writes"]
            has_grown |= not later <= live[label]
            live[label] |= later
    return live["start"]
