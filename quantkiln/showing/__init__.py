"""How results are shown: in a terminal, as Markdown and as HTML. A user's text stays text in each."""
