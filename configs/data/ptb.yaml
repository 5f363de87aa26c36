# Sentences of the Penn Treebank, from the Hub's Parquet conversion.
defaults: [auto, _self_]
path: parquet
files: hf://datasets/ptb-text-only/ptb_text_only@refs%2Fconvert%2Fparquet/penn_treebank/train/*.parquet
column: sentence
