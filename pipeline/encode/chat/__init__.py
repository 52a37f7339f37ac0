"""Turn conversations into training text, and find which of its tokens the model is trained on.

A *chat template* is the Jinja program that comes with a model and writes its markers around each message. Templates
differ widely and many drop parts of a conversation, so this package observes what a template does. No code here knows
a template by name. `encode/rendering.py` and the two encoders that use it take these steps:

1. Read a record. `records.py` takes its values out of a batch. `conversations.py` and `messages.py` bring them to one
   form, whatever dataset convention they follow, and `pairs.py` does so for preference pairs. `reasoning.py` takes
   reasoning out of the text, and `templated.py` notices a prompt that a template has rendered already.
2. Choose the template: `templates.py`.
3. Protect marker strings that occur in the content, so that a message cannot forge a turn: `literals.py`.
4. Plan the rows, so that each answer is written as it is served and no piece is dropped: `rows.py`, with `planning.py`
   and `pieces.py`.
5. Render each row: `writer.py`. It hands the template the forms that `tool_format.py`, `call_format.py`, `call_ids.py`,
   `reasoning_format.py` and `system_format.py` describe. `tracing.py` runs the template in the Jinja environment of
   `sandbox.py`, and notes which text belongs to which message. Where it cannot, `marking.py` does.
6. Find the answers in that text: `answers.py`, which learns the template's layout from `probes.py`. `certainty.py`
   checks that the answers are found correctly.
7. Turn the answers' character spans into a mask over tokens: `masks.py`.

Read `conversations.py` first for the data, then `planning.py`, `writer.py` and `answers.py`.

Terms:

- A *record* is one entry of the corpus, such as a line of a JSONL file.
- A *turn* is one message, with all that the template writes around it.
- An *answer* is a message of the assistant. Its *header* is what the template writes before it, such as
  `<|im_start|>assistant`.
- The *generation prompt* is what a template appends to ask a served model for an answer. It is usually that header.
- A *marker* is a string by which a template structures its text, such as `<|im_end|>` or `[INST]`. `markers.py`
  recognizes them.
- A *span* is a range of characters in a rendered text.
- A *row* is one training text. Most conversations give one row.
- A *piece* is one thing that a conversation says, such as a message's content, its reasoning or a tool call.
- A *probe* is a small made-up conversation that is rendered to see what a template does.
- To *reject* a record is to leave it out and list it with a reason, by raising `BadConversationError`. A template that
  can serve no record raises `TokenizerError`, which stops the run.
"""
