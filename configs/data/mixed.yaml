# The model-written text that ships with quantkiln: chats, code, other languages, mathematics and prose.
defaults: [auto, _self_]
path: mixed
