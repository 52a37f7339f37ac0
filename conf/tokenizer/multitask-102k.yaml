# Task, fill-in-the-middle and masking markers; 102,400 entries.
preset: multitask-102k
