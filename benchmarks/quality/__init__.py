"""Benchmarks of how well models learn and predict. Each writes `benchmarks/results/NAME.json`.

Those that read data take one folder, DATA, in which each needs only its own files:

    lm/gutenberg/        train.jsonl.gz and valid.jsonl.gz; see `books`
    labelled/SST-2/      GLUE's train.tsv.gz and dev.tsv
    labelled/MRPC/       GLUE's train.tsv and dev.tsv
    labelled/imdb/       train.jsonl.gz and test.jsonl.gz, shuffled, with a text and a label
    labelled/squad/      dev-v1.1.json.gz
    labelled/wnut17/     train.conll and test.conll
    tables/              ten CSV files with a column `label`; see `openml`
    mixed-tables/        gzipped CSV files with a column `target`; see `boosting`
    zeroshot/            a folder for each task, as `loopfold eval --tasks` reads them

SST-2 is by Socher et al. (2013) and MRPC by Dolan and Brockett (2005), both through GLUE (Wang et
al., 2018). IMDB is by Maas et al. (2011), SQuAD by Rajpurkar et al. (2016), and WNUT-17 by
Derczynski et al. (2017). `books`, `openml`, `boosting` and `zero_shot` credit the rest.
"""
