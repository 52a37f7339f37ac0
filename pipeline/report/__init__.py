"""Show statistics to a person: as lines in a terminal, and as a web page.

The figures come from `pipeline/stats/`, and this package only lays them out. It shows two things:

- One *snapshot*, which is a published state of an output folder. `terminal.py` has its summary. `html.py` renders its
  report.html from `report.html.jinja`, with the bars of `charts.py` and the charts of the history from `nights.py`.
- A *comparison* of tokenizers, on a sample of a corpus or by their outputs. `compared.py` has its data, and
  `comparison.py` shows it, as a page with `comparison.html.jinja`.

The template `selection.html.jinja` is here too, and `pipeline/selection/report.py` fills it in.

All pages share `head.html.jinja` and `report.css`. Read `formatting.py` first, since everything else uses it.

Tokens, file names and excerpts come from the user's data, and must never act as markup or as terminal commands. So
control characters are spelled out, and pages escape every value.
"""
