# The shipped text, unless data.path names something else.
path: null  # A file (txt, jsonl, json, csv, tsv, parquet; gzipped or not), a folder of such files, a Hub dataset, or mixed for the shipped text. If you give a list, samples are drawn equally from each entry.
column: null  # The column of text, chat messages or token ids. null looks for the usual column names. If you list several columns, they are joined into one example.
samples: auto  # The number of calibration samples. auto takes enough to give ten tokens per input channel, both to the widest layer and to each expert. auto stays between 40 and 768 samples, and is also capped to limit the run time.
pictures: auto  # For a vision model, the maximum number of chats with pictures to take from each of your sources. auto sets that maximum to data.samples. If your sources have no chats with pictures, this key instead sets how many generated pictures are added to the shipped text. In that case, auto adds one picture for every two samples of that text. 0 uses only text.
seq_len: null  # Tokens per sample. null is 512 (2048 for statistics files), or the model's context if that is shorter.
shuffle: true  # Draw rows at random. With false, a text file is cut into consecutive windows.
separator: null  # A table's separator: one character, or tab. null detects the separator from the header.
name: null  # A Hub dataset's configuration.
split: train  # A Hub dataset's split. In a folder, files named after the split are preferred.
files: null  # A pattern that selects files from a folder or a Hub dataset.
cache_dir: null  # Where the datasets library keeps its downloads.
