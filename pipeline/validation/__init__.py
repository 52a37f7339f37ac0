"""Validate a tokenizer: run every rule on it, and report all that they find.

A faulty tokenizer seldom crashes anything. It gives wrong ids, which nobody notices until a model has been trained on
them. So every run validates its tokenizer first, and `tokenmill validate` does that alone.

Terms:

- A *rule* is a function that looks for one defect, and is named after it.
- The *subject* is what a rule looks at: a spec, and the settings with which it will be used.
- A rule returns *problems*. A *finding* is a problem as the user sees it, with the rule's name, severity and remedy.
- An *error* stops a run, a *warning* is a risk to weigh, and *info* is a note. The user can *waive* most rules.
- The *spec* is a tokenizer's files merged into one description. A *role* is a special token's job, such as EOS. The
  *framing* is the tokens that go around each document, and a *probe* is a test text. See `pipeline.tokenizer`.

Many rules compare what the files say with what is in effect, so a spec has both:

    what the files say   `declarations`   every mention of an added token in any file
                         `declared`       those mentions, merged for each token
                         `stored`         tokenizer.json as it was read
                         `model_vocab`    the entries of its model
    what is in effect    `added`          the added tokens that we encode with
                         `vocab`          the id that each token really gets

Read `rule.py` first, which says how to write a rule, and then `validation.py`, which runs them. `page.py` generates
their page of the manual. The other files hold the rules:

- `files.py`: can the files be read, and are their settings safe?
- `ids.py`: does each token have one id, and each id one token?
- `names.py`: do the names of the added tokens suggest that one is missing?
- `roles.py`: are BOS, EOS and the other roles assigned well, and are documents framed well?
- `behaviour.py`: does text survive encoding and decoding?
- `chat.py`: does the chat template work?
"""

# Importing a module registers its rules. They run in this order.
from pipeline.validation import behaviour, chat, files, ids, names, roles  # noqa: F401
from pipeline.validation.rule import RULES, Subject
from pipeline.validation.validation import Finding, Validation, check_tokenizer

__all__ = ["RULES", "Finding", "Subject", "Validation", "check_tokenizer"]
