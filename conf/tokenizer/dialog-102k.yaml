# Dialogue markers; <s> is BOS, EOS and unk at once; 102,400 entries.
preset: dialog-102k
