# The shipped text, unless data.path names something else.
path: null  # A file (txt, jsonl, json, csv, tsv, parquet; gzipped or not), a folder of them, a Hub dataset, or mixed for the shipped text. A list of them is drawn from equally.
column: null  # The column of text, chat messages or token ids. null finds the usual names. A list of them is joined into one example.
samples: auto  # Samples to calibrate on. auto takes enough for ten tokens per input channel of the widest layer and of each expert. It stays between 40 and 768 samples, and also bounds the time.
pictures: auto  # For a vision model, the most chats with pictures to take from each of your sources. If you have none, it is the number of drawn pictures added to the shipped text. auto takes up to data.samples of yours, or draws one for every two samples of the shipped text. 0 uses text alone.
seq_len: null  # Tokens in each. null is 512 (2048 for statistics files), or the model's context if that is shorter.
shuffle: true  # Draw rows at random. With false, a text file is cut into consecutive windows.
separator: null  # A table's separator: one character, or tab. null finds it from the header.
name: null  # A Hub dataset's configuration.
split: train  # A Hub dataset's split. In a folder, files named for it are preferred.
files: null  # A pattern for some of a folder's or a Hub dataset's files.
cache_dir: null  # Where the datasets library keeps its downloads.
