# The validation file of the Pile.
defaults: [auto, _self_]
path: mit-han-lab/pile-val-backup
split: validation
column: text
