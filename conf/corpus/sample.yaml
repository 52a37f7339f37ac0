# The running interpreter's standard library: real code and prose, with no download.
path: ${stdlib:}
format: text
include: ["*.py"]
# Python's own tests hold a few files that are not UTF-8, on purpose. Other versions may have others.
exclude: [site-packages, dist-packages, __pycache__, encoded_modules, "bad*.py", test_source_encoding.py]
max_bad_fraction: 0.01
