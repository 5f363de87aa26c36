# Web pages: the first file of C4.
defaults: [auto, _self_]
path: allenai/c4
files: en/c4-train.00000-of-01024.json.gz
column: text
