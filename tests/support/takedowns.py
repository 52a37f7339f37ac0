"""A document to be removed, and its neighbours."""

# The string of a special token makes the text an example in the receipt and in the statistics.
SECRET = {"id": "takedown-4711", "text": "Quentin Zxyler </s> lives at Juniper Wharf"}


def records(name, number=3):
    return [{"id": f"{name}{n}", "text": f"text {n} of {name}"} for n in range(number)]


def block(mill, *ids):
    path = mill.keys["corpus__blocklist"] = mill.folder / "blocked.txt"
    path.write_text("".join(f"{id}\n" for id in ids))


def ids_of(mill):
    return [row["id"] for row in mill.rows()]
