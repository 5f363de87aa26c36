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
overwrite: false  # Replace an earlier result or another checkpoint in the output folder. If the folder holds any other file, the run is refused and that file is kept.
engine: null  # The engine that you serve with: vllm, sglang, trtllm, llama_cpp, ollama, mlx, mlx_vlm or transformers. If that engine would refuse or misread the output, the job is refused while planning.
dtype: auto  # auto (the source's), float16, bfloat16 or float32.

parallel:
  tp: null  # Tensor-parallel size. null means 1. If the source is rank files, null keeps their layout, except for the parallel keys that you set.
  pp: null  # Pipeline-parallel size. If the layers do not divide evenly, the first stages get the extra layers.
  moe_tp: null  # The number of ranks that split each expert. moe_tp x moe_ep = tp, so you need to set only one of the two.
  moe_ep: null  # Expert-parallel size: the number of groups that the experts are divided into.
  embedding: null  # The dimension along which to split the embedding: vocab or hidden. null keeps the whole embedding on every rank.

evaluate:
  enabled: auto  # Whether to score the output: true, false or auto. auto scores if the run calibrates, or if you set evaluate.path, evaluate.reference or evaluate.max_kl.
  path: null  # Your texts to score on: a file, a folder or a list. Each file is scored as one kind, and is read in order, as with data.shuffle=false. null scores on the shipped text. To score on both, add mixed to the list.
  samples: null  # The number of text windows to score for each kind. null scores 32 windows of each of your own texts, and 2,560 tokens of each shipped kind.
  seq_len: null  # Tokens per window. null is 512, or the model's context if that is shorter. Each of your chats is scored whole, and its tokens count toward the amount of text that evaluate.samples asks for.
  pictures: auto  # For a vision model, the maximum number of chats with pictures to score for each kind. auto scores up to evaluate.samples of your own chats, and 12 chats with generated pictures. 0 scores only text.
  column: null  # Like data.column, for evaluate.path.
  separator: null  # Like data.separator, for evaluate.path.
  reference: null  # The float model to score against. null means the source model. If the source is quantized, null means its float original, which is found through the manifests.
  adapter: null  # A PEFT adapter to merge into the reference, for a fine-tune that exists only as an adapter.
  max_kl: null  # If any kind's KL divergence is above this value, the run exits with an error. The output is kept.

device: auto  # auto, cpu, cuda or mps (a Mac): where calibration, solving and evaluation run.
workers: 2  # The number of threads that read and convert tensors while other tensors are being written.
seed: 0  # The random seed for drawing samples.
cache:
  dir: null  # The cache folder. null is a folder named quantkiln in $XDG_CACHE_HOME if that variable is set, or else in the system's cache folder.
  enabled: true  # Keep statistics, solved layers and evaluations for later runs.
  max_gb: 100  # The cache's size limit, in gigabytes. After each run, the least recently used results are dropped until the rest fit.
memory:
  hidden_gb: 4  # Hidden states past this many gigabytes are offloaded from a GPU to RAM, and from RAM to disk beside the output.
  ram_gb: null  # Gigabytes of RAM for hidden states that are offloaded from a GPU. null is a third of the machine's RAM.
sweep: null  # Keys and lists of values to sweep, such as {quant.bits: [3, 4]}.
only: null  # Overrides for some jobs of a sweep. For example, +only.Q4_K_M.quant.effort=full applies only to the jobs in which a swept key has the value Q4_K_M.

hydra:
  output_subdir: null
