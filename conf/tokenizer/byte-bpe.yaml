# A byte-level BPE with single and pair templates; 32,000 entries.
preset: byte-bpe
