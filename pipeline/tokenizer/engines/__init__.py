"""Turn texts into ids as fast as possible, and always into the ids that the `tokenizers` library would give.

Terms:

- An *engine* encodes a batch of texts. It adds no BOS or EOS, since `../framing.py` does that.
- The *reference* is the engine that calls `tokenizers`. Its ids are right by definition, and it takes any tokenizer.
- A *fast engine* takes only some families of tokenizers, and may differ from the reference on a few rare characters
  and strings. Text that contains one of those *needs fallback*, which means that the reference encodes it.
- A *cut* is an offset at which a text can be split in two without changing its ids. The halves are *pieces*,
  which have nothing to do with the pieces of a template.
- A *probe* is a test text. A fast engine is used only if it gives the reference's ids on all of them.
- `special_tokens` is a setting of the user's. In "match" mode the string `</s>` in a document becomes that special
  token. In "text" mode it is encoded like any other text. Added tokens that are not special match in both modes.

The files, in the order in which to read them:

- `choice.py` picks the engines for a tokenizer. Other packages start here.
- `reference.py` has the interface of an engine, and the reference.
- `routing.py` divides each batch between the fast engine and the reference. `fallback.py` finds what needs fallback,
  and `cuts.py` knows where a text may be cut.
- `families.py` recognizes the tokenizers that a fast engine may take.
- `giga.py` is the fast engine for BPE, and `giga_workarounds.py` has what it takes to keep that engine exact.
- `wordpiece.py` is the fast engine for BERT's tokenizers.
- `markers.py` wraps an engine, so that masking can put special tokens into a text.
"""
