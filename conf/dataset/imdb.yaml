# IMDB: 50,000 film reviews, 2 classes. Each client embeds its share of the sentences.
_target_: vfl_repro.data.Imdb
path: null  # the archive, its folder, or a table; null finds or downloads it
root: ${data_root}  # searched when no path is given
encoder: sentence-transformers/all-MiniLM-L6-v2  # a Hugging Face name or a folder
clients: 6  # each holds a share of the sentences
samples: null  # use a stratified sample of this size
split_seed: 0  # draws the split and the sample

batch_size: 64  # test samples a round
warmup: 40  # rounds of plain Thompson sampling before E-TS prunes
task: imdb  # the architecture of model=paper
