# Conversations, through the model's chat template.
defaults: [auto, _self_]
path: HuggingFaceH4/ultrachat_200k
split: train_sft
column: messages
