name: download-artifact
description: A stand-in for the action of this name.
inputs:
  pattern: {description: pattern}
  path: {description: path}
runs:
  using: composite
  steps:
    - id: own
      shell: bash
      env:
        INPUT_PATTERN: ${{ inputs.pattern }}
        INPUT_PATH: ${{ inputs.path }}
      run: |
        mkdir -p "$INPUT_PATH"
        find "$STORE" -mindepth 1 -maxdepth 1 -name "$INPUT_PATTERN" -exec cp -R {} "$INPUT_PATH/" \;
