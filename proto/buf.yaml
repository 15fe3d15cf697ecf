# `make lint` compares the API with that of each release in tests/pinned.
version: v2
breaking:
  use: [FILE]
