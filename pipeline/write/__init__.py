"""Write the documents that `pipeline/selection/` has chosen, in the form that a trainer reads.

A *pack* is a dataset of training rows, which `datasets` opens. An *export* is a set of flat token files in a
pretraining framework's own format. Both first put the documents in their order, with order.py.

    pack.py       the job of `pack`; rows.py fills the rows, layouts.py gives their columns, and fim.py rearranges code
    export.py     the job of `export`; formats.py has the files of each trainer
    tokenizer.py  the tokenizer that goes with either
"""
