# The keys that every recipe has. The comments in this folder are the source of docs/keys.md.
defaults:
  - _self_
  - model: default
  - data: auto
  - quant: none
  - kv: none
  - export: trtllm
  - recipe: null
  # quantkiln has its own help and log, and loading Hydra's would slow every command.
  - override hydra/help: null
  - override hydra/hydra_logging: null
  - override hydra/job_logging: null

output: null  # The folder to write. null is outputs/RECIPE.
overwrite: false  # Replace an earlier result, or another checkpoint. If the folder holds any other file, the run is refused, so that file is never deleted.
engine: null  # vllm, sglang, trtllm, llama_cpp, ollama, mlx, mlx_vlm or transformers: refuse, while planning, what it would refuse or misread.
dtype: auto  # auto (the source's), float16, bfloat16 or float32.

parallel:
  tp: null  # Tensor-parallel size. null means 1. If the source is rank files, null keeps their layout, except for the parallel keys that you set.
  pp: null  # Pipeline-parallel size. Left-over layers go to the first stages.
  moe_tp: null  # Ranks that split each expert. moe_tp x moe_ep = tp, and either implies the other.
  moe_ep: null  # Groups of experts.
  embedding: null  # Split the embedding by vocab or hidden. null keeps it whole on every rank.

evaluate:
  enabled: auto  # true, false, or auto: score where the run calibrates, or where path, reference or max_kl is given.
  path: null  # A file, a folder or a list of your texts to score on. Each file is scored as one kind, and is read as with data.shuffle=false. null scores on the shipped kinds, and mixed in a list adds them.
  samples: null  # Windows to score of each kind. null scores 32 windows of each of your own texts, and 2,560 tokens of each shipped kind.
  seq_len: null  # Tokens in each. null is 512, or the model's context if that is shorter. A chat of yours is scored whole, and counts by its tokens.
  pictures: auto  # For a vision model: the most chats with pictures to score of each kind. auto scores up to evaluate.samples of your own chats, and 12 chats with drawn pictures. 0 scores text alone.
  column: null  # As data.column.
  separator: null  # As data.separator.
  reference: null  # The float model to score against. null means the source or, if the source was quantized, the float original that the manifests lead to.
  adapter: null  # A PEFT adapter to merge into the reference, for a fine-tune that exists only as an adapter.
  max_kl: null  # Exit with an error, keeping the output, if any kind's KL divergence is above this.

device: auto  # auto, cpu, cuda or mps (a Mac): where calibration, solving and evaluation run.
workers: 2  # Threads that read and convert tensors while others are written.
seed: 0  # For the draw of samples.
cache:
  dir: null  # null is quantkiln under $XDG_CACHE_HOME, or else in the system's folder for caches.
  enabled: true  # Keep statistics, solved layers and evaluations for later runs.
  max_gb: 100  # After each run, the least recently used results are dropped until the rest fit in this.
memory:
  hidden_gb: 4  # Hidden states past this many gigabytes are offloaded from a GPU to RAM, and from RAM to disk beside the output.
  ram_gb: null  # The RAM for the hidden states that have left a GPU. null is a third of the machine's.
sweep: null  # Keys and lists of values to sweep, such as {quant.bits: [3, 4]}.
only: null  # Overrides for only those points of a sweep in which a swept key has the given value, as in +only.Q4_K_M.quant.effort=full.

hydra:
  output_subdir: null
