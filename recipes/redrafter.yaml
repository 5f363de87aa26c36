# Rank files with a ReDrafter head, on finished rank files or on a Hugging Face model.
#   run recipe=redrafter model.path=BASE drafter.path=DRAFTER
defaults:
  - trtllm
  - _self_

drafter:
  path: null  # The folder of the drafter (the ReDrafter head). It holds config.json, and either model.safetensors or model.pt.
  num_beams: 5  # The number of beams that the drafter proposes.
  draft_len: 5  # Tokens per beam.
  greedy: true  # Search greedily.

stages:
  load_drafter: {_target_: stages.LoadDrafter, path: "${drafter.path}"}
  add_drafter:
    _target_: stages.AddDrafter
    needs: [quantize, load_drafter]
    num_beams: ${drafter.num_beams}
    draft_len: ${drafter.draft_len}
    greedy: ${drafter.greedy}
  shard: {needs: [add_drafter]}
