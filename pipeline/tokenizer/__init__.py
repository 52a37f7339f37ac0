"""Read a Hugging Face tokenizer, and turn texts into exactly the ids that it defines.

A tokenizer is a folder of JSON files that repeat and often contradict each other. This package merges them into one
description, gives that a vocabulary if it has none, and encodes with it. It leaves the judging to
the *rules* in `pipeline.validation`, each of which looks for one defect.

    files --> spec --> engine: the ids of each text --> framing: BOS and EOS around them

Terms:

- The *spec* is the merged description of a tokenizer, which the rest of the project uses.
- The *model* is the algorithm that turns a word into tokens, such as BPE. An *entry* is a token of its vocabulary.
- The *split* is the pre-tokenizer's way of cutting a text into *words*, such as " the" or "!\\n". No token spans two.
- An *added token* is a string that is looked for in a text before the model sees it, such as `</s>` or four spaces.
  A *special* token is an added token that stands for structure, and not for text.
  With `encode.special_tokens=match`, its string in a document becomes that token. With `text`, it is ordinary text.
- A *role* is a job that a special token has: bos, eos, unk, pad, sep, cls or mask.
- A *step* is one stage of the normalizer, pre-tokenizer, post-processor or decoder in tokenizer.json.
- The *template* is what the post-processor puts around a text. The *framing* is what we put around each document: the
  template, adjusted by the user's settings. A chat template is something else, and `pipeline.encode.chat` handles it.
- An *engine* encodes batches of texts. The *reference* is the engine that calls the `tokenizers` library, and every
  faster engine must give the same ids.
- A *probe* is a short test text that shows how a tokenizer or an engine behaves.
- A *skeleton* is a spec that has settings and added tokens, but no vocabulary yet.
- The *recipe* is an output's record of everything that decides its ids. If it changes, the output must be rebuilt.
- A `Ragged` (see `pipeline.arrays`) holds rows of different lengths, as one array of `values` and the rows' `offsets`.

Read `spec.py` first. The other files, in the order of the data:

- Reading: `files.py` finds and parses the files, and `schema.py` checks the types of their fields.
- Merging: `declarations.py` collects the added tokens, `roles.py` assigns the roles, `template.py` reads the steps and
  the template, and `merges.py` holds a BPE's merges. `chosen_tokens.py` applies the user's choice of BOS and EOS.
- Changing the vocabulary: `vocabulary/` trains or borrows one for a skeleton, and extends a pretrained one.
- Encoding: `engines/`, then `framing.py`. `library.py` wraps `tokenizers`, and `probes.py` has the probes.
- Describing tokens: `token_text.py` says what text a token stands for, with the help of `byte_alphabet.py`, and
  `token_names.py` says what a token's name suggests.
- Auditing: `reachability.py` finds the entries that no text can give, and `rebuilt.py` imitates the tokenizer that a
  model's class in `transformers` builds.
- Writing: `export.py` gives the files of a spec, for `transformers` to load.
"""
