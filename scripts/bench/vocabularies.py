"""Measurements of `tokenmill train`: a new vocabulary, and the extension of a pretrained one.

Both learn from every second document of the prose, and count tokens on the others.
"""

import re
import shutil
import time
from collections import Counter, defaultdict
from pathlib import Path

from harness import GPT2, HERE, TOKENMILL, Bench, as_json_lines, read_texts, report, shards_of
from timing import Contender, race, time_once

from pipeline.tokenizer.files import read_files
from pipeline.tokenizer.spec import Spec
from pipeline.tokenizer.vocabulary.extending import learn_extension

_VOCAB_SIZE = 32_000
_NEW_TOKENS = 4000
# "The paper" is Purason et al., arXiv 2512.03989, on continued BPE training. Its authors' package, given the same task,
# cuts the held-out Greek text into this percentage of the tokens that it had before.
_LEFT_BY_THE_PAPER = {GPT2: 22.1, "llama3": 62.4}
# That package needs 3 to 7 CPU seconds to learn the new tokens. The lower figure is our target.
_PAPER_SECONDS = 3

_GREEK_LETTER = re.compile("[\u0370-\u03ff\u1f00-\u1fff]")
# The prose has no labels, so a language in Latin letters is told by words that the others hardly use.
_TELLING_WORDS = {
    "Danish": "og ikke af til",
    "Dutch": "het een van niet",
    "English": "the and of that",
    "Finnish": "että ovat myös ei",
    "French": "les et est nous",
    "German": "und nicht ich das",
    "Italian": "che di della per",
    "Portuguese": "não uma em os",
    "Spanish": "y el los las",
    "Swedish": "och att för inte",
}


def training(bench: Bench) -> None:
    """Compare a vocabulary of ours with one from the trainer of `tokenizers` 0.23, of the same split and size."""
    texts = _all_texts(bench)
    corpus = _write_corpus(bench, texts[::2])
    ours, theirs = bench.work / "ours", bench.work / "theirs"
    keys = ["tokenizer=chat-roles", f"train.vocab_size={_VOCAB_SIZE}", f"corpus.path={corpus}"]
    rival = [bench.oracle_python, HERE / "rivals.py", "train_with_tokenizers", ours / "tokenizer/tokenizer.json"]
    contenders = [
        Contender([*TOKENMILL, "train", *keys, f"output.dir={ours}"], lambda: _remove(ours)),
        Contender([*rival, theirs, corpus], lambda: _remove(theirs)),
    ]
    our_time, their_time = race(contenders, bench.rounds)
    report("training / tokenizers' trainer", our_time.seconds / their_time.seconds, "<= 1.0", our_time, their_time)

    by_language = defaultdict(list)
    for text in texts[1::2]:
        by_language[_language_of(text)].append(text)
    our_spec, their_spec = _load(ours / "tokenizer"), _load(theirs)
    percent = {name: _percent(our_spec, their_spec, held_out) for name, held_out in sorted(by_language.items())}
    details = [f"{name} {figure:.2f}" for name, figure in percent.items()]
    report("held-out tokens in % of that trainer's, worst language", max(percent.values()), "<= 101", *details)


def extension(bench: Bench) -> None:
    """Extend two tokenizers with Greek, and compare with the figures of the paper's own package."""
    texts = _all_texts(bench)
    greek = [text for text in texts if _is_greek(text)]
    english = [text for text in texts[:2000] if _language_of(text) == "English"]
    corpus = _write_corpus(bench, greek[::2])
    for name, left_by_the_paper in _LEFT_BY_THE_PAPER.items():
        bench.clear_output()
        folder = bench.tokenizer_path(name)
        keys = [f"tokenizer.path={folder}", f"train.extend={_NEW_TOKENS}", f"corpus.path={corpus}"]
        command = time_once([*TOKENMILL, "train", *keys, f"output.dir={bench.out}"])
        old, new = _load(folder), _load(bench.out / "tokenizer")
        left = _percent(new, old, greek[1::2])
        report(f"% of Greek tokens left, {name}", left, f"<= {left_by_the_paper * 1.01:.2f}")
        report(f"% of English tokens left, {name}", _percent(new, old, english), "<= 100")

        start = time.process_time()
        learn_extension(old, _NEW_TOKENS, greek[::2])
        seconds = time.process_time() - start
        report(f"CPU seconds to learn them, {name}", seconds, f"<= {_PAPER_SECONDS}", f"the whole command: {command}")


def _all_texts(bench: Bench) -> list[str]:
    return [text for shard in shards_of(bench.prose / "once") for text in read_texts(shard)]


def _write_corpus(bench: Bench, texts: list[str]) -> Path:
    path = bench.work / "corpus.jsonl"
    path.write_text(as_json_lines(texts))
    return path


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def _load(folder: Path) -> Spec:
    return Spec.merge(read_files(str(folder)))


def _percent(spec: Spec, other: Spec, texts: list[str]) -> float:
    """Return the tokens of the texts with one tokenizer, as a percentage of those with the other."""
    tokens, other_tokens = (len(each.compiled.encode_batch(texts, as_text=True).values) for each in (spec, other))
    return 100 * tokens / other_tokens


def _is_greek(text: str) -> bool:
    return len(_GREEK_LETTER.findall(text)) > len(text) / 4


def _language_of(text: str) -> str:
    if _is_greek(text):
        return "Greek"
    counts = Counter(text.lower().split())
    scores = {name: sum(counts[word] for word in words.split()) for name, words in _TELLING_WORDS.items()}
    # A text without any such word is most often a table of the English news.
    return max(scores, key=scores.__getitem__) if any(scores.values()) else "English"
