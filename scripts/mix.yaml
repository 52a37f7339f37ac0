# A mix of three outputs that have the same tokenizer. Copy this file, and change the folders.
#
#     make select MIX=scripts/mix.yaml    # shows what it takes of each source
#     make pack MIX=scripts/mix.yaml
mix:
  tokens: 2B # the total; by default, as many as can be taken before a source with a weight repeats
  sources:
    web:
      dir: /data/web
      weight: 70 # sources with epochs are taken first, and the rest of the total is divided by weight
    code:
      dir: /data/code
      weight: 25
      # include: [python]   # only the rows whose `source` fits a pattern, or lies in such a folder
      # snapshot: 3         # an earlier snapshot than the current one
    maths:
      dir: /data/maths
      epochs: 3 # all of it, three times
select:
  validation_fraction: 0.001 # gives validation_web, validation_code and validation_maths
