"""Shows results in a terminal, as Markdown and as HTML. A user's text stays text in each."""
