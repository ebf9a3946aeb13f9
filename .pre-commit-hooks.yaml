- id: ci-toolkit-check
  name: ci-toolkit check
  description: Lint the CI config, the registrations and the workflows.
  entry: ci-toolkit check
  language: python
  files: (\.py|\.toml|^\.github/workflows/.*)$
  pass_filenames: false
