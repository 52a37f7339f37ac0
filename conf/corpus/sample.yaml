# The running interpreter's standard library: real code and prose, with no download.
path: ${stdlib:}
format: text
include: ["*.py"]
exclude: [site-packages, dist-packages, __pycache__, test, tests, idle_test]
